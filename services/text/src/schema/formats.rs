//! The `format` of a string, as a pattern. Each allows the usual spellings, and nothing invalid.

use std::sync::LazyLock;

pub enum Format {
    Pattern(&'static str),
    /// JSON Schema defines it, but no pattern here does.
    Unenforced,
    /// It is no format of JSON Schema, such as OpenAPI's `int32`, so it rules nothing out.
    Annotation,
}

const UNENFORCED: [&str; 9] = [
    "idn-email",
    "idn-hostname",
    "iri",
    "iri-reference",
    "json-pointer",
    "regex",
    "relative-json-pointer",
    "uri-reference",
    "uri-template",
];

/// RFC 3339, from the year 1 on.
fn date() -> String {
    let year = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])";
    let up_to_28 = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])";
    let later = "(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31";
    let multiple_of_4 = "(0[48]|[2468][048]|[13579][26])";
    format!("({year}-({up_to_28}|{later})|([0-9]{{2}}{multiple_of_4}|{multiple_of_4}00)-02-29)")
}

/// RFC 3339, without leap seconds.
fn time() -> String {
    let minute = "([01][0-9]|2[0-3]):[0-5][0-9]";
    format!(r"{minute}:[0-5][0-9](\.[0-9]+)?([Zz]|[+-]{minute})")
}

/// RFC 3339, appendix A.
fn duration() -> String {
    let in_order =
        |a, b, c| format!("([0-9]+{a}([0-9]+{b}([0-9]+{c})?)?|[0-9]+{b}([0-9]+{c})?|[0-9]+{c})");
    let days = in_order('Y', 'M', 'D');
    let clock = in_order('H', 'M', 'S');
    format!("P({days}(T{clock})?|T{clock}|[0-9]+W)")
}

/// RFC 1123.
fn hostname() -> String {
    let label = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
    format!(r"{label}(\.{label})*")
}

/// RFC 5321, with no quoted names or address literals.
fn email() -> String {
    let atom = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+";
    let label = "[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?";
    format!(r"{atom}(\.{atom})*@{label}(\.{label})*")
}

fn ipv4() -> String {
    let byte = "([1-9]?[0-9]|1[0-9]{2}|2[0-4][0-9]|25[0-5])";
    format!(r"{byte}(\.{byte}){{3}}")
}

/// RFC 4291, in groups of hex digits only.
fn ipv6() -> String {
    let group = "[0-9A-Fa-f]{1,4}";
    let groups = |least: usize, most: usize| match most {
        0 => String::new(),
        _ => format!(
            "({group}(:{group}){{{},{}}}){}",
            least.saturating_sub(1),
            most - 1,
            if least == 0 { "?" } else { "" }
        ),
    };
    let shortened =
        (0..8).map(|before| format!("{}::{}", groups(before, before), groups(0, 7 - before)));
    format!("({}|{})", groups(8, 8), Vec::from_iter(shortened).join("|"))
}

/// RFC 3986.
fn uri() -> String {
    let or = |others: &str| format!("([A-Za-z0-9._~!$&'()*+,;={others}-]|%[0-9A-Fa-f]{{2}})");
    let authority = format!(r"({}*@)?({}*|\[{}\])(:[0-9]*)?", or(":"), or(""), ipv6());
    let path = format!("(//{authority}(/{0}*)?|/?({1}{0}*)?)", or(":@/"), or(":@"));
    format!(r"[A-Za-z][A-Za-z0-9+.-]*:{path}(\?{0}*)?(#{0}*)?", or(":@/?"))
}

static PATTERNS: LazyLock<[(&str, String); 10]> = LazyLock::new(|| {
    [
        ("date", date()),
        ("time", time()),
        ("date-time", format!("{}[Tt]{}", date(), time())),
        ("duration", duration()),
        ("hostname", hostname()),
        ("email", email()),
        ("ipv4", ipv4()),
        ("ipv6", ipv6()),
        ("uri", uri()),
        ("uuid", "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}".into()),
    ]
    .map(|(name, pattern)| (name, format!("^{pattern}$")))
});

pub fn named(name: &str) -> Format {
    match PATTERNS.iter().find(|(own, _)| *own == name) {
        Some((_, pattern)) => Format::Pattern(pattern),
        None if UNENFORCED.contains(&name) => Format::Unenforced,
        None => Format::Annotation,
    }
}
