//! The collectives of a forward pass.

use tandem_checkpoint::{ModelSpec, Sharding};
use tandem_kernels::FEW_SUMMED_ROWS;
use tandem_sim::{Exchange, Exchanges};

/// How ranks combine their parts of a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combining {
    /// As Tandem does on GPUs: with the fixed tree of partial sums if the model has one, and else by gathering.
    Tandem,
    /// For comparison: by gathering, whatever the model.
    Gather,
    /// For comparison: by the usual two all-reduces a layer.
    AllReduce,
}

/// Each of these collectives goes once around the ring of the `ranks`.
fn gathers(collectives: usize, ranks: usize, bytes_per_row: f64) -> Exchange {
    Exchange { collectives, hops: collectives * (ranks - 1), bytes_per_row }
}

/// The collectives in all the layers of a pass of so many rows.
fn in_layers(spec: &ModelSpec, ranks: usize, combining: Combining, rows: usize) -> Exchange {
    let sharding = match combining {
        Combining::Tandem => Sharding::on_gpus(spec, ranks),
        Combining::Gather => Sharding::gathered(ranks),
        Combining::AllReduce => {
            // An all-reduce goes around the ring twice, with a rank's part of a bfloat16 row in each hop.
            let collectives = 2 * spec.layers.len();
            let hops = collectives * 2 * (ranks - 1);
            let bytes_per_row = (hops * spec.hidden_size * size_of::<u16>()) as f64 / ranks as f64;
            return Exchange { collectives, hops, bytes_per_row };
        }
    };
    let layers = spec.layers.iter().map(|layer| sharding.layer_traffic(spec, layer, rows));
    let collectives: u64 = layers.clone().map(|traffic| traffic.collectives).sum();
    let bytes: u64 = layers.map(|traffic| traffic.bytes).sum();
    gathers(collectives as usize, ranks, bytes as f64 / rows as f64)
}

pub fn exchanges(spec: &ModelSpec, ranks: usize, combining: Combining) -> Exchanges {
    if ranks == 1 {
        return Exchanges::default();
    }
    let gathered_f32 =
        |values: usize| (values * size_of::<f32>() * (ranks - 1)) as f64 / ranks as f64;
    // Once a pass, the ranks gather the embeddings and the logits.
    let outside = gathers(2, ranks, gathered_f32(spec.hidden_size));
    let pass = |rows| {
        let inside = in_layers(spec, ranks, combining, rows);
        Exchange {
            collectives: inside.collectives + outside.collectives,
            hops: inside.hops + outside.hops,
            bytes_per_row: inside.bytes_per_row + outside.bytes_per_row,
        }
    };
    Exchanges {
        small_rows: FEW_SUMMED_ROWS,
        small: pass(FEW_SUMMED_ROWS),
        large: pass(FEW_SUMMED_ROWS + 1),
        bytes_per_sample: gathered_f32(spec.vocab_size),
    }
}
