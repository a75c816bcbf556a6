//! The checks that time a device, on random weights.

use std::cell::{Cell, RefCell};

use tandem_kernels::{DeviceError, KvDtype};

use crate::baseline::Baseline;
use crate::check::{Check, Figure, Record};
use crate::random_model::RandomModel;
use crate::subject::{ModelShape, Precision, kv_name};

/// What the checks of one device share.
pub struct Timings<'a, B: Baseline> {
    pub backend: &'a B,
    pub subject: ModelShape,
    /// If set, the only figure of a kernel that is measured, for a profiler to look at.
    pub only_figure: Option<String>,
    /// The best so far, in bytes a second.
    bandwidth: Cell<Option<f64>>,
    /// That of the latest check, since the next may want it too and packing it takes seconds.
    pub(super) model: RefCell<Option<RandomModel<B>>>,
}

impl<'a, B: Baseline> Timings<'a, B> {
    pub fn new(backend: &'a B, subject: ModelShape) -> Self {
        Self {
            backend,
            subject,
            only_figure: None,
            bandwidth: Cell::new(None),
            model: RefCell::new(None),
        }
    }

    /// On a shared host the bandwidth drifts, so a check may measure it again.
    pub(super) fn measure_bandwidth(&self) -> Result<f64, DeviceError> {
        let measured = self.backend.bandwidth(4 * self.subject.uncached_bytes)?;
        let best = measured.max(self.bandwidth.get().unwrap_or_default());
        self.bandwidth.set(Some(best));
        Ok(best)
    }

    /// The part of the read bandwidth that reading `bytes` in `seconds` takes.
    pub(super) fn share_of_bandwidth(
        &self,
        bytes: usize,
        seconds: f64,
    ) -> Result<f64, DeviceError> {
        let bandwidth = self.bandwidth.get().map_or_else(|| self.measure_bandwidth(), Ok)?;
        Ok(bytes as f64 / seconds / bandwidth)
    }

    /// Frees the device's memory for work that needs no whole model.
    pub fn drop_model(&self) {
        self.model.take();
    }

    fn check<'b>(
        &'b self,
        name: String,
        time: impl FnOnce(Record<'_>) -> anyhow::Result<()> + 'b,
    ) -> Check<'b> {
        Check::new(name, move |record| time(record).map(|()| "timed".into()))
    }

    /// The read bandwidth, then whole steps with bf16 weights.
    pub fn bf16_steps(&self) -> Vec<Check<'_>> {
        let bandwidth = self.check("read bandwidth".into(), |record| {
            record(Figure::new("read bandwidth", self.measure_bandwidth()? / 1e9, "GB/s"));
            Ok(())
        });
        let long_contexts = [KvDtype::Bf16, KvDtype::Int8].map(|kv| {
            let name = format!("long contexts, {}", kv_name(kv));
            self.check(name, move |record| self.time_long_steps(kv, record))
        });
        [bandwidth, self.steps(Precision::Bf16)].into_iter().chain(long_contexts).collect()
    }

    /// Each kernel of such a step alone.
    pub fn bf16_kernels(&self) -> Vec<Check<'_>> {
        let attention = [KvDtype::Bf16, KvDtype::Int8].map(|kv| {
            let name = format!("attention, {}", kv_name(kv));
            self.check(name, move |record| Ok(self.time_attention(kv, record)?))
        });
        let rowwise =
            self.check("kernels of one row".into(), |record| Ok(self.time_rowwise(record)?));
        [self.gemms(Precision::Bf16)].into_iter().chain(attention).chain([rowwise]).collect()
    }

    /// Whole steps and single GEMMs with quantized weights.
    pub fn quantized(&self, precision: Precision) -> Vec<Check<'_>> {
        vec![self.steps(precision), self.gemms(precision)]
    }

    /// The kernels of a layer of experts, with weights of each of these precisions.
    pub fn experts(&self, precisions: &[Precision]) -> Vec<Check<'_>> {
        let model = self.subject.moe.name;
        let gemms = precisions.iter().map(|&precision| {
            self.check(format!("experts of {model}, {precision}"), move |record| {
                self.drop_model();
                Ok(self.time_grouped_gemms(precision, record)?)
            })
        });
        let routing =
            self.check(format!("routing of {model}"), |record| Ok(self.time_routing(record)?));
        gemms.chain([routing]).collect()
    }

    fn steps(&self, precision: Precision) -> Check<'_> {
        self.check(format!("steps, {precision}"), move |record| self.time_steps(precision, record))
    }

    fn gemms(&self, precision: Precision) -> Check<'_> {
        self.check(format!("GEMMs, {precision}"), move |record| {
            self.drop_model();
            Ok(self.time_gemms(precision, record)?)
        })
    }
}
