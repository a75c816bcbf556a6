//! Spans, and the headers that join them across processes.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use opentelemetry::propagation::TextMapPropagator;
pub use opentelemetry::trace::SpanKind as Kind;
use opentelemetry::trace::{SpanBuilder, SpanRef, Status, TraceContextExt, Tracer};
use opentelemetry::{Context, KeyValue};
use opentelemetry_http::{HeaderExtractor, HeaderInjector};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracer;
use tonic::codegen::http::HeaderMap;

/// The header that names a request, from the client to the nodes and back.
pub const REQUEST_ID: &str = "x-request-id";
const LONGEST_ID: usize = 128;

pub(crate) static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// A stretch of work, which ends when its last copy is dropped. In a process that exports no traces, it
/// and all its children are nothing.
#[derive(Clone, Default)]
pub struct Span(Option<Context>);

impl Span {
    /// Begins a part of this work.
    pub fn child(&self, name: &'static str, kind: Kind) -> Self {
        Self(self.0.as_ref().zip(TRACER.get()).map(|(parent, tracer)| {
            let span = SpanBuilder::from_name(name).with_kind(kind);
            Context::new().with_span(tracer.build_with_context(span, parent))
        }))
    }

    /// Whether anybody will see it.
    pub fn is_sampled(&self) -> bool {
        self.0.as_ref().is_some_and(|context| context.span().span_context().is_sampled())
    }

    fn record(&self, write: impl FnOnce(SpanRef<'_>)) -> &Self {
        self.0.iter().map(Context::span).find(SpanRef::is_recording).map(write);
        self
    }

    /// Gives it another name.
    pub fn rename(&self, name: impl FnOnce() -> String) -> &Self {
        self.record(|span| span.update_name(name()))
    }

    /// Sets an attribute.
    pub fn text(&self, key: &'static str, value: &str) -> &Self {
        self.record(|span| span.set_attribute(KeyValue::new(key, value.to_owned())))
    }

    /// Sets an attribute to a count.
    pub fn number(&self, key: &'static str, value: u64) -> &Self {
        self.record(|span| span.set_attribute(KeyValue::new(key, value as i64)))
    }

    /// Marks it as failed. The `kind` is one of few, and the `cause` quotes no client.
    pub fn fail(&self, kind: &str, cause: impl Into<Cow<'static, str>>) {
        self.text("error.type", kind).record(|span| span.set_status(Status::error(cause)));
    }

    /// For logs.
    pub fn trace_id(&self) -> Option<String> {
        let context = self.0.as_ref().filter(|_| self.is_sampled())?;
        Some(context.span().span_context().trace_id().to_string())
    }
}

/// The request that some work is for.
#[derive(Clone)]
pub struct Origin {
    /// Printable ASCII.
    pub id: Arc<str>,
    /// What the work is a part of.
    pub span: Span,
}

impl Origin {
    /// What a caller's headers say. An id or a `traceparent` that is missing or unusable is made anew.
    pub fn read(headers: &HeaderMap) -> Self {
        let is_usable = |id: &&str| {
            (1..=LONGEST_ID).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic())
        };
        let given = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_usable);
        let extract = |_| {
            TraceContextPropagator::new()
                .extract_with_context(&Context::new(), &HeaderExtractor(headers))
        };
        Self {
            id: given.map_or_else(|| format!("{:032x}", fastrand::u128(..)).into(), Arc::from),
            span: Span(TRACER.get().map(extract)),
        }
    }

    /// The same request, within a new child span.
    pub fn child(&self, name: &'static str, kind: Kind) -> Self {
        Self { id: Arc::clone(&self.id), span: self.span.child(name, kind) }
    }

    /// A call whose receiver can [`read`](Self::read) this.
    pub fn call<T>(&self, message: T) -> tonic::Request<T> {
        let mut call = tonic::Request::new(message);
        let headers: &mut HeaderMap = call.metadata_mut().as_mut();
        self.label(headers);
        if let Some(context) = &self.span.0 {
            TraceContextPropagator::new().inject_context(context, &mut HeaderInjector(headers));
        }
        call
    }

    /// Adds the id to some headers.
    pub fn label(&self, headers: &mut HeaderMap) {
        headers.insert(REQUEST_ID, self.id.parse().expect("it is printable"));
    }
}
