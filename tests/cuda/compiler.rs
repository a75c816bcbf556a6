//! NVIDIA's own compiler on every kernel.

use tandem_kernels::cuda::{Compiler, Program, Version};

use crate::machine::{GPU, Machine, on, toolkit};

/// The number before `words` in the compiler's report.
fn reported(log: &str, words: &str) -> usize {
    let before = log.split_once(words).unwrap_or_else(|| panic!("no \"{words}\" in {log}")).0;
    before.split_whitespace().last().unwrap().parse().unwrap()
}

fn compile_all(capability: u32) {
    let compiler = Compiler::find(Version(13, 0), None).unwrap();
    let mut spilling = Vec::new();
    for program in Program::all(capability) {
        let compiled = compiler.compile(&program, capability).unwrap();
        let name = &program.name;
        let log = &compiled.log;
        assert!(
            compiled.cubin.starts_with(b"\x7fELF") && !log.contains("warning"),
            "{name}: {log}"
        );
        // The assembler says so where it serializes wgmmas, or ignores setmaxnreg.
        assert!(!log.contains("Performance Loss"), "{name}: {log}");
        let registers = reported(log, "registers");
        println!("sm_{capability} {name}: {registers} registers");
        assert!(registers * program.threads as usize <= 65_536, "{name} could not be launched");
        // A stack frame is where spills go, and arrays that did not fit in registers.
        let local = ["bytes spill stores", "bytes spill loads", "bytes stack frame"];
        if local.into_iter().any(|words| reported(log, words) > 0) {
            spilling.push(compiled.log);
        }
    }
    assert!(spilling.is_empty(), "{}", spilling.join("\n"));
}

/// The stand-in is on the loader's path as well, and has to lose to the toolkit that is named.
fn real_compiler() -> Machine {
    Machine::new(GPU).with("CUDA_HOME", toolkit())
}

#[test]
fn every_kernel_compiles_for_sm_80_without_spills() {
    on(real_compiler, || compile_all(80));
}

#[test]
fn every_kernel_compiles_for_sm_90_without_spills() {
    on(real_compiler, || compile_all(90));
}

#[test]
fn every_kernel_compiles_for_sm_120_without_spills() {
    on(real_compiler, || compile_all(120));
}
