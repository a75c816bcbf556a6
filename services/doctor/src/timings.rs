//! The checks that time a device, on random weights.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use anyhow::{bail, ensure};
use tandem_kernels::cuda::Allowed;
use tandem_kernels::{DeviceError, KvDtype, Shapes};
use tandem_launch::tuning::{self, Outcome};

use crate::baseline::Baseline;
use crate::check::{Check, Figure, Record, Skipped};
use crate::random_model::RandomModel;
use crate::subject::{ModelShape, Precision, StepShape, kv_name};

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
    /// The seconds of steps with bf16 weights and KV, by their layers and shape.
    pub(super) bf16_seconds: RefCell<HashMap<(usize, StepShape), f64>>,
    /// Why tuning first left some sizes without a choice.
    untuned: RefCell<Option<String>>,
}

impl<'a, B: Baseline> Timings<'a, B> {
    pub fn new(backend: &'a B, subject: ModelShape) -> Self {
        Self {
            backend,
            subject,
            only_figure: None,
            bandwidth: Cell::new(None),
            model: RefCell::new(None),
            bf16_seconds: RefCell::default(),
            untuned: RefCell::default(),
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

    /// Gives a GPU the variants that a node would choose. [`Self::variants`] reports the rejected ones.
    pub(super) fn tune(&self, shapes: Shapes, kv: KvDtype) -> Outcome {
        let outcome = match self.backend.fork() {
            Ok(backend) => tuning::tune(&backend.with_kv_dtype(kv), &[shapes], Allowed::All),
            Err(error) => Outcome { shortfall: Some(error.to_string()), ..Outcome::default() },
        };
        if let Some(cause) = &outcome.shortfall {
            self.untuned.borrow_mut().get_or_insert_with(|| cause.clone());
        }
        outcome
    }

    /// Tunes a GPU for these precisions. It fails if any variant has been rejected, by now or before.
    pub fn variants<'b>(&'b self, precisions: &'b [Precision]) -> Check<'b> {
        Check::new("kernel variants", move |_| {
            self.drop_model();
            let tune = |precision: &Precision| {
                let rows = self.subject.attention_shapes().rows;
                self.tune(Shapes { rows, ..self.subject.shapes::<B>(*precision) }, KvDtype::Bf16)
            };
            let choices: usize = precisions.iter().map(tune).map(|tuned| tuned.choices).sum();
            let rejections = tuning::rejections(self.backend);
            let named = Vec::from_iter(rejections.iter().map(ToString::to_string));
            ensure!(named.is_empty(), "{}", named.join("; "));
            if let Some(cause) = &*self.untuned.borrow() {
                bail!(Skipped(format!("a node would serve with the plain kernels: {cause}")));
            }
            ensure!(choices > 0, Skipped("this device has none".into()));
            Ok(format!("the fastest with the plain kernel's bits, at {choices} sizes"))
        })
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

    /// The kernels of a gated delta-rule layer.
    pub fn delta_rule(&self) -> Check<'_> {
        self.check(format!("delta rule of {}", self.subject.hybrid.name), |record| {
            self.drop_model();
            Ok(self.time_delta_rule(record)?)
        })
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
