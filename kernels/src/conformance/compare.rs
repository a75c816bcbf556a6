//! What operations gave, and the first value in which that differs from what was wanted.

use crate::{DeviceError, Format, LaunchLog, Ops};

/// Where a wanted value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Oracle {
    /// From the reference.
    Reference,
    /// From the same backend, for the same row in a step of another size, tiling or width.
    AnotherStep,
}

/// The first wrong value of a check.
#[derive(Clone, Debug)]
pub struct Mismatch {
    /// What gave it.
    pub operation: String,
    /// The kernels that the operation launched.
    pub kernels: Vec<String>,
    /// Its place in the operation's output, row by row.
    pub index: usize,
    /// The value.
    pub got: f32,
    /// What it should have been.
    pub want: f32,
    /// Where that comes from.
    pub oracle: Oracle,
}

impl std::fmt::Display for Mismatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { index, got, want, .. } = self;
        write!(f, "value {index} is {got}, but ")?;
        match self.oracle {
            Oracle::Reference => write!(f, "the reference gives {want}")?,
            Oracle::AnotherStep => write!(f, "the same row gave {want} in another step")?,
        }
        if self.kernels.is_empty() {
            return Ok(());
        }
        write!(f, " (from {})", self.kernels.join(", "))
    }
}

/// Why a check failed, before it is known which check it was.
#[derive(Debug)]
pub enum Error {
    Mismatch(Box<Mismatch>),
    Device(DeviceError),
}

impl From<DeviceError> for Error {
    fn from(error: DeviceError) -> Self {
        Self::Device(error)
    }
}

/// How far an output may stray on a device that has an order and roundings of its own.
#[derive(Clone, Copy)]
pub enum Precision {
    Exact,
    /// A few fp32 operations in another order.
    Fp32,
    /// A long sum, perhaps of factors that were rounded to f16.
    Sum,
    /// A result that was rounded to 16 bits, or a product of two sums.
    Rounded,
    Attention,
    /// A GEMM whose inputs a CPU quantizes to eight bits and a GPU does not.
    Quantized,
}

impl Precision {
    /// This precision, for a GEMM with weights of `format`.
    pub fn with(self, format: Format) -> Self {
        if let Format::Quantized(_) = format { Self::Quantized } else { self }
    }

    /// Its part of a backend's tolerance.
    fn share(self) -> f32 {
        match self {
            Self::Exact => 0.0,
            Self::Fp32 => 0.0005,
            Self::Sum => 0.05,
            Self::Rounded => 0.5,
            Self::Attention => 1.0,
            Self::Quantized => 2.0,
        }
    }
}

/// What one operation gave.
#[derive(Clone)]
pub struct Output {
    pub operation: String,
    pub precision: Precision,
    pub values: Vec<f32>,
    pub kernels: Vec<String>,
}

impl Output {
    /// Compares it with what the reference gave.
    pub fn check_against_reference(&self, wanted: &[f32], tolerance: f32) -> Result<(), Error> {
        // Values that the CPU's denormal rule makes zero are smaller than this.
        const NEGLIGIBLE: f32 = 1e-9;
        let squares: f64 = wanted.iter().map(|want| f64::from(*want).powi(2)).sum();
        let typical = (squares / wanted.len() as f64).sqrt() as f32 + NEGLIGIBLE;
        let allowed = tolerance * self.precision.share();
        for index in 0..wanted.len().max(self.values.len()) {
            let [got, want] =
                [&self.values, wanted].map(|all| *all.get(index).unwrap_or(&f32::NAN));
            let is_close = (got - want).abs() < allowed * (typical + want.abs());
            if want.is_nan() || (got.to_bits() != want.to_bits() && !is_close) {
                return Err(self.mismatch(index, got, want, Oracle::Reference));
            }
        }
        Ok(())
    }

    /// Checks that its rows repeat those of an `earlier` step, bit for bit.
    pub fn check_same_bits(&self, earlier: &Self) -> Result<(), Error> {
        self.check_repeats(&earlier.values)
    }

    /// Checks that its values repeat `earlier` ones, bit for bit.
    pub fn check_repeats(&self, earlier: &[f32]) -> Result<(), Error> {
        let mut pairs = self.values.iter().zip(earlier.iter().cycle()).enumerate();
        match pairs.find(|(_, (got, want))| got.to_bits() != want.to_bits()) {
            Some((index, (got, want))) => {
                Err(self.mismatch(index, *got, *want, Oracle::AnotherStep))
            }
            None => Ok(()),
        }
    }

    fn mismatch(&self, index: usize, got: f32, want: f32, oracle: Oracle) -> Error {
        let Self { operation, kernels, .. } = self;
        let operation = operation.clone();
        let kernels = kernels.clone();
        Error::Mismatch(Box::new(Mismatch { operation, kernels, index, got, want, oracle }))
    }
}

/// Makes outputs, each with the kernels that were launched since the one before.
pub struct Recorder<'a, B> {
    backend: &'a B,
    launches: LaunchLog,
    kernels: Vec<String>,
}

impl<'a, B: Ops> Recorder<'a, B> {
    pub fn new(backend: &'a B) -> Self {
        Self { backend, launches: LaunchLog::start(backend), kernels: Vec::new() }
    }

    pub fn values(&mut self, operation: &str, precision: Precision, values: Vec<f32>) -> Output {
        // With no launch in between, this is one more output of the same kernels.
        let launched = self.launches.take(self.backend);
        if !launched.is_empty() {
            self.kernels = launched;
        }
        Output { operation: operation.into(), precision, values, kernels: self.kernels.clone() }
    }

    pub fn rows(
        &mut self,
        operation: &str,
        precision: Precision,
        rows: &B::Rows,
    ) -> Result<Output, DeviceError> {
        Ok(self.values(operation, precision, self.backend.download(rows)?))
    }
}
