//! How the emulated GPU's `mma` rounds.

use std::path::Path;

use safetensors::SafeTensors;
use tandem_kernels::Dtype;
use tandem_kernels::cuda::mma_probe::{COLUMNS, DEPTH_BYTES, Operands, ROWS};
use tandem_kernels::math::to_bf16;

use crate::all_stages_of_the_kit::{Report, rehearsal};
use crate::machine::{Machine, block_on, inside, on, open};

/// Names a file that the GPU kit wrote on a real GPU.
const RECORDING: &str = "TEST_TENSOR_CORES";

/// `c` plus the products of these factors with one, in bf16.
fn dot(gpu: usize, factors: &[f32], c: f32) -> f32 {
    let padded = |values: Vec<u8>, bytes| [values.clone(), vec![0; bytes - values.len()]].concat();
    let bf16 =
        |values: &[f32]| Vec::from_iter(values.iter().flat_map(|x| to_bf16(*x).to_le_bytes()));
    let operands = Operands {
        dtype: Dtype::Bf16,
        a: padded(bf16(factors), ROWS * DEPTH_BYTES),
        b: padded(bf16(&[1.0; 16]), COLUMNS * DEPTH_BYTES),
        c: padded(c.to_le_bytes().into(), ROWS * COLUMNS * size_of::<f32>()),
    };
    f32::from_le_bytes(*operands.multiply(&open(gpu)).unwrap().first_chunk().unwrap())
}

#[test]
fn products_are_aligned_and_truncated_and_so_is_their_sum() {
    on(
        || Machine::new("90:2:4096,80:2:4096"),
        || {
            let [hopper, ampere] = [0, 1];
            let ulp = f32::EPSILON;
            // Rounding to nearest would give one ulp more.
            assert_eq!(dot(hopper, &[0.75 * ulp], 1.0), 1.0);
            assert_eq!(dot(hopper, &[-0.75 * ulp], -1.0), -1.0);
            // Hopper keeps two bits below the last of fp32, and Ampere one.
            assert_eq!(dot(hopper, &[ulp / 4.0; 16], 1.0), 1.0 + 4.0 * ulp);
            assert_eq!(dot(hopper, &[ulp / 8.0; 16], 1.0), 1.0);
            assert_eq!(dot(ampere, &[ulp / 2.0; 16], 1.0), 1.0 + 8.0 * ulp);
            assert_eq!(dot(ampere, &[ulp / 4.0; 16], 1.0), 1.0);
            // Ampere truncates after each half of the products.
            let one_in_each_half =
                [0, 1].map(|_| [ulp / 2.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]).concat();
            assert_eq!(dot(hopper, &one_in_each_half, 1.0), 1.0 + ulp);
            assert_eq!(dot(ampere, &one_in_each_half, 1.0), 1.0);
        },
    );
}

fn replay(file: &Path) {
    let bytes = std::fs::read(file).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    for (name, dtype) in [("bf16", Dtype::Bf16), ("f16", Dtype::F16), ("tf32", Dtype::F32)] {
        let tensor =
            |part: &str| tensors.tensor(&format!("{name}.{part}")).unwrap().data().to_vec();
        let operands = Operands { dtype, a: tensor("a"), b: tensor("b"), c: tensor("c") };
        assert!(operands.samples() > 0);
        let [emulated, recorded] = [operands.multiply(&open(0)).unwrap(), tensor("d")];
        assert_eq!(emulated.len(), recorded.len());
        let pairs = emulated.as_chunks::<4>().0.iter().zip(recorded.as_chunks().0);
        for (index, (emulated, recorded)) in pairs.enumerate() {
            let sample = index / (ROWS * COLUMNS);
            let element = index % (ROWS * COLUMNS);
            let [emulated, recorded] = [*emulated, *recorded].map(u32::from_le_bytes);
            assert!(
                emulated == recorded,
                "{name}, sample {sample}, element {element}: {emulated:#x}, but the GPU gave {recorded:#x}"
            );
        }
    }
}

/// Without a recording of a real GPU, it takes that of a rehearsal, which passes only with the bits of
/// the published model.
#[test]
fn the_emulator_gives_the_bits_that_the_kit_recorded() {
    let Some(test) = inside(|| replay(std::env::var(RECORDING).unwrap().as_ref())) else { return };
    let replay_on_its_gpu = |file: &Path| {
        let (_, header) = SafeTensors::read_metadata(&std::fs::read(file).unwrap()).unwrap();
        let metadata = header.metadata().as_ref().unwrap();
        assert_eq!([&metadata["format"], &metadata["version"]], ["tandem-tensor-cores", "1"]);
        let machine =
            Machine::new(&format!("{}:2:4096", metadata["capability"])).with(RECORDING, file);
        let output = machine.attempt(test);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    if let Some(file) = std::env::var_os(RECORDING) {
        return replay_on_its_gpu(file.as_ref());
    }
    for gpu in ["80:2:4096", "90:2:4096"] {
        let machine = Machine::new(gpu);
        let report = block_on(Report::of(rehearsal(&machine, &["--stage", "tensor-cores"])));
        assert_eq!(report.code, Some(0), "{}", report.printed);
        replay_on_its_gpu(&report.folder.path().join("tensor-cores.safetensors"));
    }
}
