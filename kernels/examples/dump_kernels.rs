//! Compiles the hot kernels for `make kernel-report`. It needs NVRTC and no GPU.
//!
//! `dump_kernels FOLDER [WORD]` writes each kernel's cubin and the compiler's log, and lists them in `kernels.tsv`.
//! With a word, it takes only the kernels that have it in their label, such as `sm_90a` or `attention`.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use tandem_kernels::Format;
use tandem_kernels::cpu::own_scheme;
use tandem_kernels::cuda::{Compiler, Program, Role, Stages, Version};
use tandem_kernels::quant::{Code, Number, Part, Scheme};

const ARCHITECTURES: [(&str, u32); 3] = [("sm_80", 80), ("sm_90a", 90), ("sm_100", 100)];
const HOT_HEAD_DIMS: [usize; 3] = [64, 128, 256];
const HOT_KV_LORA_RANK: usize = 512;
const COLUMNS: &str =
    "architecture\tname\trole\tformat\trows\tthreads\tshared_bytes\tstages\tstage_bytes";

/// The defaults, and what most published checkpoints have.
fn hot_formats() -> [(&'static str, Format); 6] {
    let gptq = Scheme::new(Code::U4, Number::F16, 128).with(Part::Zero, Number::U8, 128);
    [
        ("bf16", Format::BF16),
        ("int8", Format::Quantized(own_scheme(Code::U8, false))),
        ("int4", Format::Quantized(own_scheme(Code::U4, false))),
        ("gptq/awq", Format::Quantized(gptq)),
        ("mxfp4", Format::Quantized(Scheme::MXFP4)),
        ("fp8", Format::Quantized(Scheme::new(Code::E4m3, Number::F32, 128))),
    ]
}

struct Kernel {
    architecture: &'static str,
    capability: u32,
    /// The name of its weights' format, if it has weights.
    format: &'static str,
    program: Program,
}

impl Kernel {
    /// Those without a role are among them, so that the report can tell if one should have had one.
    fn all(architecture: &'static str, capability: u32) -> impl Iterator<Item = Self> {
        let gemms = hot_formats().into_iter().flat_map(move |(name, format)| {
            Program::gemms(format, capability).into_iter().map(move |program| (name, program))
        });
        let others = Program::all(capability).into_iter().filter(|program| match program.role {
            Role::Gemm { .. } | Role::GroupedGemm { .. } => false,
            Role::Attention { head_dim } => HOT_HEAD_DIMS.contains(&head_dim),
            Role::LatentAttention { kv_lora_rank } => kv_lora_rank == HOT_KV_LORA_RANK,
            Role::DeltaRule | Role::Rowwise | Role::Other => true,
        });
        let programs = gemms.chain(others.map(|program| ("", program)));
        programs.map(move |(format, program)| Self { architecture, capability, format, program })
    }

    fn label(&self) -> String {
        format!("{}-{}", self.architecture, self.program.name)
    }

    fn line(&self) -> String {
        let Self { architecture, format, .. } = self;
        let Program { name, threads, shared_bytes, role, stages, .. } = &self.program;
        let Stages { count, bytes } = stages;
        let (role, rows) = match role {
            Role::Gemm { rows, .. } => ("gemm", *rows),
            Role::GroupedGemm { rows, .. } => ("grouped_gemm", *rows),
            Role::Attention { .. } | Role::LatentAttention { .. } => ("attention", 0),
            Role::DeltaRule => ("delta_rule", 0),
            Role::Rowwise => ("rowwise", 0),
            Role::Other => ("other", 0),
        };
        format!(
            "{architecture}\t{name}\t{role}\t{format}\t{rows}\t{threads}\t{shared_bytes}\t{count}\t{bytes}\n"
        )
    }

    fn compile_into(
        &self,
        compiler: &Compiler,
        folder: &Path,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        let compiled = compiler.compile(&self.program, self.capability)?;
        let path = folder.join(self.label());
        std::fs::write(path.with_extension("cubin"), compiled.cubin)?;
        Ok(std::fs::write(path.with_extension("log"), compiled.log)?)
    }
}

fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let mut arguments = std::env::args().skip(1);
    let folder = PathBuf::from(arguments.next().ok_or("usage: dump_kernels FOLDER [WORD]")?);
    let word = arguments.next().unwrap_or_default();
    let kernels =
        ARCHITECTURES.into_iter().flat_map(|(name, capability)| Kernel::all(name, capability));
    let kernels = Vec::from_iter(kernels.filter(|kernel| kernel.label().contains(&word)));
    if kernels.is_empty() {
        return Err(format!("no kernel has {word} in its label").into());
    }

    std::fs::create_dir_all(&folder)?;
    let compiler = Compiler::find(Version(13, 0), None)?;
    let next = AtomicUsize::new(0);
    let work = || {
        let mut own = std::iter::from_fn(|| kernels.get(next.fetch_add(1, Ordering::Relaxed)));
        own.try_for_each(|kernel| kernel.compile_into(&compiler, &folder))
    };
    let threads = std::thread::available_parallelism()?.get();
    std::thread::scope(|scope| {
        let workers = Vec::from_iter((0..threads).map(|_| scope.spawn(work)));
        workers.into_iter().try_for_each(|worker| worker.join().expect("compiling does not panic"))
    })?;
    let lines = String::from_iter(kernels.iter().map(Kernel::line));
    Ok(std::fs::write(folder.join("kernels.tsv"), format!("{COLUMNS}\n{lines}"))?)
}
