//! gRPC, chat completions, Responses and Messages, held to one another.

mod clients;
mod errors;
mod families;
mod messages;
mod promise;
mod responses;
mod vllm;

use serde_json::{Value, json};
use tandem_tests::cluster::Cluster;
use tandem_tests::fixtures;
use tandem_tests::stand_in::StandIn;

const CHAT: &str = "/v1/chat/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";

/// A model that thinks, and that says whatever stands between `«` and `»` in its prompt.
async fn parrot() -> StandIn {
    let quoted = |prompt: &str| {
        let (_, rest) = prompt.rsplit_once('«').unwrap_or_default();
        rest.split_once('»').unwrap_or_default().0.replace('¶', "</think>")
    };
    StandIn::join(Cluster::empty().await, fixtures::template("tagged"), quoted).await
}

/// A request on `route` that has the [`parrot`] say `text`.
fn saying(route: &str, text: &str) -> Value {
    // The template drops all that comes before this tag.
    let text = text.replace("</think>", "¶");
    let member = if route == RESPONSES { "input" } else { "messages" };
    json!({member: [{"role": "user", "content": format!("«{text}»")}], "seed": 1})
}

fn call(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

/// `tide`, as the API of `route` declares it.
fn tide(route: &str) -> Value {
    let schema = json!({"type": "object", "properties": {"port": {"type": "string"}}});
    let function = json!({"name": "tide", "description": "High water", "parameters": schema});
    match route {
        CHAT => json!({"type": "function", "function": function}),
        RESPONSES => tandem_tests::http::with(&function, &json!({"type": "function"})),
        _ => json!({"name": "tide", "description": "High water", "input_schema": schema}),
    }
}
