//! Which web pages may call a router.
//!
//! Where no key is needed, any page that its user opens could call it: from another origin, or from
//! the page's own, once the page's host name has been pointed at loopback.

use std::net::IpAddr;
use std::time::Duration;

use axum::extract::Request;
use axum::http::header::{HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderName, Method, Uri};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::error::{ErrorKind, RouterError};

const ALL: &str = "*";
/// The response headers that a page may read, besides the usual ones.
const EXPOSED: [&str; 5] =
    ["retry-after", "retry-after-ms", "traceparent", "x-request-id", "x-should-retry"];

/// The exceptions that an admin has named. In either list, `*` is all.
#[derive(Clone, Default)]
pub struct Browsers {
    /// As [`origin`] returns them.
    pub allowed_origins: Vec<String>,
    /// As [`host`] returns them.
    pub allowed_hosts: Vec<String>,
}

/// Reads an origin, and writes it as a browser does.
pub fn origin(text: &str) -> Result<String, &'static str> {
    let text = text.trim().to_lowercase();
    let wrong =
        "give a scheme and a host, such as https://chat.example.com or http://localhost:3000, or *";
    if text == ALL {
        return Ok(text);
    }
    let uri: Uri = text.parse().map_err(|_| wrong)?;
    let (scheme, authority) = uri.scheme_str().zip(uri.authority()).ok_or(wrong)?;
    match (scheme, authority.port_u16()) {
        _ if uri.path() != "/" || authority.as_str().contains(['*', '@']) => Err(wrong),
        ("http", Some(80)) | ("https", Some(443)) => Ok(format!("{scheme}://{}", authority.host())),
        _ => Ok(format!("{scheme}://{authority}")),
    }
}

/// Reads a host name, with any port, and returns the name.
pub fn host(text: &str) -> Result<String, &'static str> {
    let wrong = "give a host name, such as llm.example.com, or *";
    let authority: Authority = text.trim().parse().map_err(|_| wrong)?;
    let name = authority.host().trim_end_matches('.').to_lowercase();
    if name != ALL && name.contains('*') { Err(wrong) } else { Ok(name) }
}

fn is_listed(list: &[String], name: &[u8]) -> bool {
    list.iter().any(|listed| listed == ALL || listed.as_bytes() == name)
}

impl Browsers {
    /// For a front that needs no key. Beyond loopback its names are not known, unless some are listed.
    pub(crate) fn check(&self, request: &Request, is_loopback: bool) -> Result<(), RouterError> {
        let origin = request.headers().get(ORIGIN);
        if origin.is_some_and(|origin| !is_listed(&self.allowed_origins, origin.as_bytes())) {
            let message =
                "this web page may not call the router; name its origin with --allowed-origin";
            return Err(ErrorKind::Forbidden.error(message));
        }
        let header = request.headers().get(HOST).map(|value| value.to_str().unwrap_or_default());
        let mut names = request.uri().host().into_iter().chain(header);
        if (is_loopback || !self.allowed_hosts.is_empty())
            && !names.all(|name| self.answers_to(name))
        {
            let message =
                "the router does not answer to this host name; name it with --allowed-host";
            return Err(ErrorKind::Forbidden.error(message));
        }
        Ok(())
    }

    /// Nobody can point an address, or a name under `localhost`, elsewhere.
    fn answers_to(&self, authority: &str) -> bool {
        let name = host(authority).unwrap_or_default();
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || name.rsplit('.').next() == Some("localhost")
            || is_listed(&self.allowed_hosts, name.as_bytes())
    }

    /// Answers preflight requests, and lets the allowed pages read responses.
    pub(crate) fn cors(&self) -> Option<CorsLayer> {
        let origins = Some(self.allowed_origins.clone()).filter(|origins| !origins.is_empty())?;
        let cors = CorsLayer::new()
            .allow_origin(AllowOrigin::predicate(move |origin, _| {
                is_listed(&origins, origin.as_bytes())
            }))
            .allow_methods([Method::GET, Method::POST])
            .allow_headers(AllowHeaders::mirror_request())
            .allow_private_network(true)
            .expose_headers(EXPOSED.map(HeaderName::from_static))
            .max_age(Duration::from_secs(600));
        Some(cors)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn origins_and_hosts_are_read_as_people_copy_them() {
        assert_eq!(origin("HTTPS://Chat.Example.com:443/").unwrap(), "https://chat.example.com");
        assert_eq!(origin("http://[::1]:3000").unwrap(), "http://[::1]:3000");
        assert_eq!(origin("chrome-extension://abc").unwrap(), "chrome-extension://abc");
        for wrong in ["example.com", "localhost:3000", "https://a.com/chat", "https://*.a.com", ""]
        {
            assert!(origin(wrong).is_err(), "{wrong}");
        }
        assert_eq!([host("LLM.lan.:8000"), host("*")], [Ok("llm.lan".into()), Ok("*".into())]);
        assert!(host("http://llm.lan").is_err() && host("*.lan").is_err());
    }
}
