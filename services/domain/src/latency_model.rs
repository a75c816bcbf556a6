//! The latency model of a forward pass: linear between [`KNOTS`] in the rows, plus terms for sampling
//! and attention.

/// Close together where a device's tiles make the cost a staircase.
pub const KNOTS: [usize; 22] =
    [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 2048, 65_536];

/// The knots, and then a draw, a key and a pair.
pub const TERMS: usize = KNOTS.len() + 3;

/// The prior for those three, as parts of a pass of one row.
const EXTRAS: [f64; 3] = [3e-3, 5e-5, 2e-6];

/// The prior is that so many rows double the cost of one.
const DOUBLING_ROWS: f64 = 32.0;

/// More rows may take this part of the time that a limit on gaps leaves, whatever the margin.
const LEAST_SLACK: f64 = 0.3;

/// How a target's experts make a pass dearer with each row, until all of them are read.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct ExpertLoad {
    /// Experts in a layer.
    pub experts: usize,
    /// Those that each row uses.
    pub active: usize,
    /// The part of one row's weights that is in those.
    pub share: f64,
}

impl ExpertLoad {
    /// The weights that so many rows read over those that one row reads, if rows choose independently.
    pub fn weights_read(&self, rows: usize) -> f64 {
        let chance = self.active as f64 / self.experts as f64;
        let woken = 1.0 - (1.0 - chance).powi(rows as i32);
        1.0 - self.share + self.share * woken / chance
    }
}

/// Seconds for each term.
#[derive(Clone, Debug, PartialEq)]
pub struct LatencyModel(pub [f64; TERMS]);

impl LatencyModel {
    /// For a model of which only the cost of about one row is known.
    pub fn prior(one_row: f64) -> Self {
        Self(std::array::from_fn(|term| match KNOTS.get(term) {
            Some(rows) => one_row * (1.0 + *rows as f64 / DOUBLING_ROWS),
            None => one_row * EXTRAS[term - KNOTS.len()],
        }))
    }

    /// For a node that has timed no step yet.
    pub fn untimed() -> Self {
        Self::prior(0.01)
    }

    /// The prior for a model with `experts`, in which a draft token's row may wake more of them. From
    /// knot to knot it grows as the weights that are read do, or as the usual prior does if that is more.
    pub fn prior_with_experts(one_row: f64, experts: ExpertLoad) -> Self {
        let dense = Self::prior(one_row);
        let mut latency = dense.clone();
        for knot in 1..KNOTS.len() {
            let woken = experts.weights_read(KNOTS[knot]) / experts.weights_read(KNOTS[knot - 1]);
            latency.0[knot] = latency.0[knot - 1] * woken.max(dense.0[knot] / dense.0[knot - 1]);
        }
        latency
    }

    /// The terms that a pass with rows has, and how often.
    #[inline]
    pub fn terms(Pass { rows, samples, keys, pairs }: Pass) -> [(usize, f64); 5] {
        let after = KNOTS.partition_point(|knot| *knot < rows).clamp(1, KNOTS.len() - 1);
        let part = (rows - KNOTS[after - 1]) as f64 / (KNOTS[after] - KNOTS[after - 1]) as f64;
        let extra = |index: usize, count: usize| (KNOTS.len() + index, count as f64);
        [(after - 1, 1.0 - part), (after, part), extra(0, samples), extra(1, keys), extra(2, pairs)]
    }

    /// In seconds.
    #[inline]
    pub fn of(&self, pass: Pass) -> f64 {
        if pass.rows == 0 {
            0.0
        } else {
            Self::terms(pass).iter().map(|(term, count)| self.0[*term] * count).sum()
        }
    }

    /// What a key and a pair cost.
    pub fn attention(&self) -> [f64; 2] {
        [self.0[TERMS - 2], self.0[TERMS - 1]]
    }

    /// The longest that a step with prompts may be predicted to take beside the pass `decoding`, if it is to
    /// take less than `gap` seconds although it may take `overrun` times what is predicted.
    pub fn step_limit(&self, gap: f64, overrun: f64, decoding: Pass) -> f64 {
        let plain = self.of(decoding);
        (gap / overrun.max(1.0)).max(plain + LEAST_SLACK * (gap - plain))
    }

    /// How many of `most` rows from position `start` can join `pass`, if that is to take `limit` seconds at most.
    pub fn rows_within(&self, limit: f64, pass: Pass, start: usize, most: usize) -> usize {
        let mut range = 0..most;
        while !range.is_empty() {
            let rows = range.start + range.len().div_ceil(2);
            let mut larger = pass;
            larger.add(start, rows, 1);
            range = if self.of(larger) <= limit { rows..range.end } else { range.start..rows - 1 };
        }
        range.start
    }
}

/// The size of a forward pass, on which its latency depends.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pass {
    /// Tokens that are computed.
    pub rows: usize,
    /// Tokens that are sampled.
    pub samples: usize,
    /// Tokens whose KV is read.
    pub keys: usize,
    /// Times that a row attends to one of them.
    pub pairs: usize,
}

impl Pass {
    /// One row for each of the `answers`, which have `context` tokens in all.
    pub fn decoding(answers: f64, context: f64) -> Self {
        let rows = answers as usize;
        let keys = context as usize;
        Self { rows, samples: rows, keys, pairs: keys }
    }

    /// A proposer's `rows` rows of one sequence from position `start`, of which it expands some. If it drafts a
    /// `block` of several tokens, each of those is a row too.
    pub fn drafting(start: usize, rows: usize, expansions: usize, block: usize) -> Self {
        let mut pass = Self::default();
        let block_rows = if block > 1 { expansions * block } else { 0 };
        pass.add(start, rows + block_rows, expansions * block);
        pass
    }

    /// Adds `rows` rows of one sequence, from position `start`.
    pub fn add(&mut self, start: usize, rows: usize, samples: usize) {
        if rows > 0 {
            self.rows += rows;
            self.samples += samples;
            self.keys += start + rows;
            self.pairs += rows * start + rows * (rows + 1) / 2;
        }
    }

    /// Adds a row that samples, after the rows that its sequence has.
    pub fn extend(&mut self, position: usize) {
        self.rows += 1;
        self.samples += 1;
        self.keys += 1;
        self.pairs = self.pairs + position + 1;
    }
}

impl std::ops::AddAssign for Pass {
    fn add_assign(&mut self, other: Self) {
        self.rows += other.rows;
        self.samples += other.samples;
        self.keys += other.keys;
        self.pairs += other.pairs;
    }
}
