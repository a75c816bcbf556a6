//! Sends spans to a collector, as the `OTEL_*` variables say.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{SpanExporter as Otlp, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::resource::{EnvResourceDetector, TelemetryResourceDetector};
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use tandem_security::Credentials;
use tokio::runtime::Handle;

use crate::span::TRACER;

/// How long a process that is ending waits for its collector.
const LAST_WORDS: Duration = Duration::from_secs(1);
const USUAL_TIMEOUT_MS: u64 = 10_000;

/// The variables ask for what cannot be done.
#[derive(Debug, thiserror::Error)]
#[error("cannot export traces: {0}")]
pub struct ExportError(String);

fn unusable(error: impl ToString) -> ExportError {
    ExportError(format!("{}; correct the OTEL_EXPORTER_OTLP_ variables", error.to_string()))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// A setting for traces, or else the one for all signals.
fn setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

fn is_wanted() -> Result<bool, ExportError> {
    if variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Ok(false);
    }
    match variable("OTEL_TRACES_EXPORTER").map(|name| name.to_lowercase()).as_deref() {
        None => Ok(setting("ENDPOINT").is_some()),
        Some("otlp") => Ok(true),
        Some("none") => Ok(false),
        Some(other) => {
            Err(ExportError(format!("OTEL_TRACES_EXPORTER is {other:?}; use otlp or none")))
        }
    }
}

/// The library would sample everything instead, and say nothing.
fn check_sampler() -> Result<(), ExportError> {
    let Some(name) = variable("OTEL_TRACES_SAMPLER") else { return Ok(()) };
    let is_ratio = |text: &str| text.parse().is_ok_and(|ratio: f64| (0.0..=1.0).contains(&ratio));
    let kind = name.strip_prefix("parentbased_").unwrap_or(&name);
    match (kind, variable("OTEL_TRACES_SAMPLER_ARG")) {
        ("traceidratio", Some(ratio)) if !is_ratio(&ratio) => Err(ExportError(format!(
            "OTEL_TRACES_SAMPLER_ARG is {ratio:?}; give a number from 0 to 1"
        ))),
        ("always_on" | "always_off" | "traceidratio", _) => Ok(()),
        _ => Err(ExportError(format!(
            "OTEL_TRACES_SAMPLER is {name:?}; use always_on, always_off or traceidratio, \
             alone or after parentbased_"
        ))),
    }
}

/// The library reads all the variables but those for TLS.
fn connect() -> Result<Otlp, ExportError> {
    let endpoint = setting("ENDPOINT").unwrap_or_else(|| "http://localhost".into());
    let [ca, cert, key] = ["CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"]
        .map(|name| setting(name).map(PathBuf::from));
    if cert.is_some() != key.is_some() {
        return Err(unusable("CLIENT_CERTIFICATE and CLIENT_KEY need each other"));
    }
    let own = cert.as_deref().zip(key.as_deref());
    let is_plain = endpoint.starts_with("http://");
    match setting("PROTOCOL").as_deref().unwrap_or("http/protobuf") {
        "grpc" => {
            let is_plain = is_plain || setting("INSECURE").is_some_and(|value| value == "true");
            let tls = (!is_plain).then(|| tandem_security::client_tls(ca.as_deref(), own));
            let tls = tls.transpose().map_err(unusable)?.into_iter();
            tls.fold(Otlp::builder().with_tonic(), WithTonicConfig::with_tls_config).build()
        }
        "http/protobuf" => {
            if !is_plain && !endpoint.starts_with("https://") {
                return Err(unusable("the endpoint has to start with http:// or https://"));
            }
            let timeout = setting("TIMEOUT").and_then(|ms| ms.parse().ok());
            let mut client = reqwest::Client::builder()
                .timeout(Duration::from_millis(timeout.unwrap_or(USUAL_TIMEOUT_MS)));
            let text = |file| Credentials { tls_ca: file, api_key: None }.roots().map_err(unusable);
            let roots = text(ca)?.map(|pem| reqwest::Certificate::from_pem_bundle(pem.as_bytes()));
            if roots.is_some() || is_plain {
                client = client.tls_certs_only(roots.unwrap_or(Ok(Vec::new())).map_err(unusable)?);
            }
            if let Some((cert, key)) = own {
                let key = std::fs::read_to_string(key).map_err(unusable)?;
                let pem = text(Some(cert.into()))?.unwrap_or_default() + "\n" + &key;
                client =
                    client.identity(reqwest::Identity::from_pem(pem.as_bytes()).map_err(unusable)?);
            }
            Otlp::builder().with_http().with_http_client(client.build().map_err(unusable)?).build()
        }
        other => return Err(unusable(format!("{other:?} is neither http/protobuf nor grpc"))),
    }
    .map_err(unusable)
}

/// Runs on the library's own thread, which has no runtime, and whose queue drops what does not fit.
#[derive(Debug)]
struct SpanSender {
    otlp: Otlp,
    runtime: Handle,
    is_failing: AtomicBool,
}

impl SpanExporter for SpanSender {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.runtime.block_on(self.otlp.export(batch));
        match (&outcome, self.is_failing.swap(outcome.is_err(), Relaxed)) {
            (Err(error), false) => {
                tracing::warn!("spans are dropped until the collector takes them: {error}");
            }
            (Ok(()), true) => tracing::info!("the collector takes spans again"),
            _ => {}
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}

/// Spans are exported for as long as this is kept. Drop it before its runtime.
pub struct Exporting(SdkTracerProvider);

impl Exporting {
    /// Starts if the variables name a collector. They override the name of the `service`.
    pub fn start(service: &str, runtime: &Handle) -> Result<Option<Self>, ExportError> {
        if !is_wanted()? {
            return Ok(None);
        }
        check_sampler()?;
        let _entered = runtime.enter();
        let courier =
            SpanSender { otlp: connect()?, runtime: runtime.clone(), is_failing: false.into() };
        let resource = Resource::builder_empty()
            .with_service_name(service.to_owned())
            .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
            .with_attribute(KeyValue::new(
                "service.instance.id",
                format!("{:016x}", fastrand::u64(..)),
            ))
            .with_detectors(&[
                Box::new(TelemetryResourceDetector),
                Box::new(EnvResourceDetector::new()),
            ])
            .with_attributes(
                variable("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name)),
            );
        let provider = SdkTracerProvider::builder().with_resource(resource.build());
        let provider = provider.with_batch_exporter(courier).build();
        TRACER.get_or_init(|| provider.tracer("tandem"));
        Ok(Some(Self(provider)))
    }
}

impl Drop for Exporting {
    fn drop(&mut self) {
        let _ = self.0.shutdown_with_timeout(LAST_WORDS);
    }
}
