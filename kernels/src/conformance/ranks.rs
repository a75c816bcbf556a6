//! The collectives: every rank of a group gets the bits that one device gets alone.

use std::ops::Range;

use fastrand::Rng;
use tandem_domain::{BlockId, TokenId};

use super::compare::{Error, Output, Precision, Recorder};
use super::inputs::{Outputs, SEED, random_weight, staged, values};
use super::schemes;
use crate::{
    Batch, CommunicatorOf, DeviceError, Dtype, Feed, Format, HostMatrix, LEAF_UNIT, LEAVES,
};
use crate::{Device, side_by_side};
use crate::{FEW_SUMMED_ROWS, Ops, Partition, Portion, Reference, ShardShape, TiledOperation};

const INPUTS: usize = 70;
/// They divide unevenly and off the edges of vectors, and then evenly on them.
const OUTPUTS: [usize; 2] = [37, 192];
const SUMMED_OUTPUTS: usize = 35;

fn formats() -> [Format; 2] {
    [Format::BF16, Format::Quantized(schemes()[0])]
}

/// One rank of a group, or a device alone.
struct Member<'a, B: Ops> {
    backend: &'a B,
    communicator: Option<&'a CommunicatorOf<B>>,
}

impl<B: Ops> Member<'_, B> {
    fn divide(&self, total: usize) -> Partition {
        Partition::new(total, 1, self.communicator.map_or(1, |all| all.width()))
    }

    fn own(&self, total: usize) -> Range<usize> {
        self.divide(total).part(self.communicator.map_or(0, |own| own.rank()))
    }

    /// This rank's outputs of a weight.
    fn portion<'a>(&self, whole: HostMatrix<'a>) -> HostMatrix<'a> {
        let of = whole.rows().len();
        let own = self.own(of);
        let row_bytes = whole.format.row_bytes(whole.inputs);
        let bytes = &whole.bytes[own.start * row_bytes..own.end * row_bytes];
        HostMatrix { bytes, portion: Portion::Outputs { first: own.start, of }, ..whole }
    }

    /// Has `compute` write this rank's columns of `whole`, after a slice if it `adds`, and gathers them.
    fn gathered(
        &self,
        whole: &mut B::Rows,
        shape: ShardShape,
        adds: bool,
        compute: impl FnOnce(&mut B::Rows),
    ) -> Result<(), DeviceError> {
        let Some(communicator) = self.communicator else {
            compute(whole);
            return Ok(());
        };
        let mut shard = self.backend.shard(communicator, shape)?;
        if adds {
            self.backend.slice(whole, &mut shard);
        }
        compute(&mut shard.rows);
        self.backend.all_gather(&shard, whole);
        Ok(())
    }

    /// An embedding, a GEMM that adds to its output, and a gated GEMM, each divided by outputs.
    fn divided(&self, rng: &mut Rng, format: Format, outputs: usize, rows: usize) -> Outputs {
        let backend = self.backend;
        let mut recorder = Recorder::new(backend);
        let [gate, up] = [(); 2].map(|()| random_weight(rng, format, outputs, INPUTS));
        let [gate, up] =
            [&gate, &up].map(|bytes| self.portion(HostMatrix::new(format, INPUTS, bytes)));
        let table = backend.matrix(&[gate])?;
        let mut batch = Batch::default();
        for _ in 0..rows {
            batch.push(0, [Feed::Token(TokenId(rng.u32(..outputs as u32)))], &[BlockId(0)]);
        }
        let mut x = backend.rows(rows, INPUTS)?;
        backend.embed(&table, &staged(backend, &batch)?, &backend.sampled_tokens(1)?, &mut x);
        self.communicator.iter().for_each(|communicator| backend.merge(communicator, &mut x));
        let embedded = recorder.rows("merged embeddings", Precision::Exact, &x)?;

        let shape = |dtype| ShardShape { rows, uses: 1, columns: self.divide(outputs), dtype };
        let mut sums = backend.upload(&values(rng, rows * outputs), outputs)?;
        self.gathered(&mut sums, shape(Dtype::F32), true, |own| backend.add_gemm(&x, &table, own))?;
        let added = recorder.rows("a gathered GEMM", Precision::Exact, &sums)?;

        let gated = backend.gated_matrix(gate, up)?;
        let mut operands = backend.operands(rows, outputs, Dtype::Bf16)?;
        self.gathered(&mut operands, shape(Dtype::Bf16), false, |own| {
            backend.gemm(&x, &gated, own)
        })?;
        Ok(vec![embedded, added, recorder.rows("gathered operands", Precision::Exact, &operands)?])
    }

    fn summed(&self, case: &Summed) -> Result<Output, DeviceError> {
        let backend = self.backend;
        let mut recorder = Recorder::new(backend);
        let own = self.own(LEAVES);
        let leaves = own.clone().map(|leaf| backend.matrix(&[case.leaf(leaf)]));
        let leaves = leaves.collect::<Result<Vec<_>, _>>()?;
        let x = case.upload_inputs(backend, own)?;
        let mut out = backend.upload(&case.residual, SUMMED_OUTPUTS)?;
        let partials = backend.partial_sums(self.communicator, case.rows, SUMMED_OUTPUTS)?;
        backend.add_partial_sums(&x, &leaves, &partials, &mut out);
        recorder.rows("a tree of partial sums", Precision::Rounded.with(case.format), &out)
    }

    fn run(&self, summed: &[Summed]) -> Outputs {
        let rng = &mut Rng::with_seed(SEED);
        let mut all = Vec::new();
        for ((format, outputs), rows) in formats().into_iter().zip(OUTPUTS).zip([19, 3]) {
            all.extend(self.divided(rng, format, outputs, rows)?);
        }
        for case in summed {
            all.push(self.summed(case)?);
        }
        self.communicator.map_or(Ok(()), |communicator| communicator.check()).map(|()| all)
    }
}

/// The inputs of a tree of partial sums.
struct Summed {
    format: Format,
    rows: usize,
    /// The last leaf is shorter than the others.
    edges: Partition,
    leaves: Vec<Vec<u8>>,
    x: Vec<f32>,
    residual: Vec<f32>,
}

impl Summed {
    fn new(rng: &mut Rng, format: Format, rows: usize) -> Self {
        let edges = Partition::new(LEAVES * LEAF_UNIT - 14, LEAF_UNIT, LEAVES);
        let leaves =
            edges.parts().map(|leaf| random_weight(rng, format, SUMMED_OUTPUTS, leaf.len()));
        let leaves = leaves.collect();
        let x = values(rng, rows * edges.total());
        Self { format, rows, edges, leaves, x, residual: values(rng, rows * SUMMED_OUTPUTS) }
    }

    fn leaf(&self, index: usize) -> HostMatrix<'_> {
        let whole = HostMatrix::new(self.format, self.edges.part(index).len(), &self.leaves[index]);
        HostMatrix { portion: Portion::Leaf, ..whole }
    }

    /// The columns of `x` that some leaves read.
    fn upload_inputs<B: Ops>(
        &self,
        backend: &B,
        leaves: Range<usize>,
    ) -> Result<B::Rows, DeviceError> {
        let columns = self.edges.part(leaves.start).start..self.edges.part(leaves.end - 1).end;
        let rows = self.x.chunks(self.edges.total()).map(|row| &row[columns.clone()]);
        backend.upload(&Vec::from_iter(rows).concat(), columns.len())
    }

    /// The same product with no tree.
    fn reference(&self) -> Result<Vec<f32>, DeviceError> {
        let reference = Reference::default();
        let mut out = reference.upload(&self.residual, SUMMED_OUTPUTS)?;
        for leaf in 0..LEAVES {
            let x = self.upload_inputs(&reference, leaf..leaf + 1)?;
            reference.add_gemm(&x, &reference.matrix(&[self.leaf(leaf)])?, &mut out);
        }
        reference.download(&out)
    }
}

/// Holds a tree on one device to the reference, and to the same bits under every tiling.
fn check_tree<B: Ops>(alone: &Member<'_, B>, case: &Summed, tolerance: f32) -> Result<(), Error> {
    let chosen = alone.summed(case)?;
    chosen.check_against_reference(&case.reference()?, tolerance)?;
    for tiling in alone.backend.tilings(TiledOperation::Gemm(case.format)) {
        alone.backend.force_tiling(Some(&tiling.name));
        alone.summed(case)?.check_same_bits(&chosen)?;
    }
    alone.backend.force_tiling(None);
    Ok(())
}

pub fn check<B: Ops>(backends: &[B], tolerance: f32) -> Result<(), Error> {
    let rng = &mut Rng::with_seed(SEED);
    let mut summed = Vec::new();
    if B::SUMS_PARTIALS && LEAVES.is_multiple_of(backends.len()) {
        let cases = formats().into_iter().zip([FEW_SUMMED_ROWS + 1, 3]);
        summed.extend(cases.map(|(format, rows)| Summed::new(rng, format, rows)));
    }
    let alone = Member { backend: &backends[0], communicator: None };
    summed.iter().try_for_each(|case| check_tree(&alone, case, tolerance))?;
    let wanted = alone.run(&summed)?;
    let communicators = B::connect(backends, !summed.is_empty())?;
    let of_ranks = side_by_side(backends.iter().zip(communicators), |(backend, own)| {
        own.abort_on_failure(|| Member { backend, communicator: Some(&own) }.run(&summed))
    });
    for outputs in of_ranks {
        for (got, want) in outputs?.iter().zip(&wanted) {
            assert_eq!(got.values.len(), want.values.len());
            got.check_same_bits(want)?;
        }
    }
    Ok(())
}
