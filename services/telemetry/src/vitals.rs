//! What `/metrics` and `/live` answer with. A process's router and nodes all report here.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use prometheus::{Registry, TextEncoder};

/// The content type of [`Vitals::metrics`].
pub const METRICS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

type Source = Box<dyn Fn(&mut Sheet) + Send>;

/// Figures that are kept elsewhere anyway, and are read only when somebody asks.
#[derive(Default)]
pub struct Sheet {
    families: BTreeMap<&'static str, MetricFamily>,
    fault: Option<String>,
}

impl Sheet {
    /// Adds a sample. A name that ends in `_total` is a counter's, and any other a gauge's.
    pub fn add(&mut self, name: &'static str, labels: &[(&str, &str)], value: f64, help: &str) {
        let pair = |(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name((*name).into());
            pair.set_value((*value).into());
            pair
        };
        let mut sample = Metric::from_label(labels.iter().map(pair).collect());
        let family = self.families.entry(name).or_default();
        if name.ends_with("_total") {
            let mut counter = Counter::default();
            counter.set_value(value);
            sample.set_counter(counter);
            family.set_field_type(MetricType::COUNTER);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            sample.set_gauge(gauge);
            family.set_field_type(MetricType::GAUGE);
        }
        family.set_name(name.into());
        family.set_help(help.into());
        family.mut_metric().push(sample);
    }

    /// Says that the process is in a state that a restart would mend.
    pub fn condemn(&mut self, fault: String) {
        self.fault = Some(fault);
    }

    /// This sheet's samples alone, in Prometheus's text format.
    pub fn into_text(self) -> String {
        encode(self.families.into_values())
    }
}

/// Copies share their figures.
#[derive(Clone, Default)]
pub struct Vitals {
    registry: Registry,
    sources: Arc<Mutex<Vec<Source>>>,
}

impl Vitals {
    /// Has `source` fill in its part of every sheet.
    pub fn consult(&self, source: impl Fn(&mut Sheet) + Send + 'static) {
        self.sources.lock().push(Box::new(source));
    }

    /// Includes an instrument that counts by itself, and whose name no other has.
    pub fn keep<C: Collector + Clone + 'static>(&self, made: prometheus::Result<C>) -> C {
        let instrument = made.expect("its names are valid");
        self.registry.register(Box::new(instrument.clone())).expect("it is the only one");
        instrument
    }

    fn sheet(&self) -> Sheet {
        let mut sheet = Sheet::default();
        let version = [("version", env!("CARGO_PKG_VERSION"))];
        sheet.add("tandem_build_info", &version, 1.0, "The release that this process runs.");
        self.sources.lock().iter().for_each(|source| source(&mut sheet));
        sheet
    }

    /// Why the process should be restarted, if it should.
    pub fn fault(&self) -> Option<String> {
        self.sheet().fault
    }

    /// In Prometheus's text format.
    pub fn metrics(&self) -> String {
        encode(self.sheet().families.into_values().chain(self.registry.gather()))
    }
}

fn encode(families: impl Iterator<Item = MetricFamily>) -> String {
    TextEncoder.encode_to_string(&Vec::from_iter(families)).expect("each has a name and a sample")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sources_share_a_family_and_a_name_stays_inside_its_label() {
        let vitals = Vitals::default();
        vitals.consult(|sheet| sheet.add("sent_total", &[("peer", "a\"}\n\\")], 7.0, "Sent."));
        vitals.consult(|sheet| sheet.add("sent_total", &[("peer", "b")], 8.0, "Sent."));
        let want = "# TYPE sent_total counter\nsent_total{peer=\"a\\\"}\\n\\\\\"} 7\nsent_total{peer=\"b\"} 8\n";
        assert!(vitals.metrics().contains(want), "{}", vitals.metrics());
    }
}
