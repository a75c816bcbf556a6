//! Requests that grow in one respect.

use serde_json::{Value, json};

pub const CHAT: &str = "/v1/chat/completions";

pub struct Input {
    pub name: &'static str,
    pub path: &'static str,
    pub body: fn(usize) -> Value,
    /// A size that clients commonly reach.
    pub usual: usize,
    /// About the largest that a request's limits on size let in.
    pub largest: usize,
}

/// Words of five letters or so, few of which repeat.
pub fn words(bytes: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..bytes).map(|_| if rng.usize(..6) == 0 { ' ' } else { rng.lowercase() }).collect()
}

pub fn hello() -> Value {
    json!({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1, "seed": 0})
}

fn chat(name: &str, value: Value) -> Value {
    let mut body = hello();
    body[name] = value;
    body
}

fn form(schema: Value) -> Value {
    chat("response_format", json!({"type": "json_schema", "json_schema": {"schema": schema}}))
}

fn properties(count: usize) -> Value {
    (0..count).map(|n| (format!("p{n}"), json!({"type": "string"}))).collect()
}

fn tools(count: usize) -> Value {
    let tool = |n| {
        let parameters = json!({"properties": properties(3)});
        json!({"type": "function", "function": {"name": format!("f{n}"), "parameters": parameters}})
    };
    let mut body = chat("tools", (0..count).map(tool).collect());
    body["tool_choice"] = "required".into();
    body
}

fn union(count: usize) -> Value {
    let option =
        |n| json!({"type": "object", "properties": {"k": {"const": n}}, "required": ["k"]});
    form(json!({"oneOf": Vec::from_iter((0..count).map(option))}))
}

pub const ALL: [Input; 12] = [
    Input {
        name: "text to tokenize",
        path: "/tokenize",
        body: |bytes| json!({"prompt": words(bytes)}),
        usual: 150_000,
        largest: 16_700_000,
    },
    Input {
        name: "one long word",
        path: "/tokenize",
        body: |bytes| json!({"prompt": "a".repeat(bytes)}),
        usual: 1_000,
        largest: 1_000_000,
    },
    Input {
        name: "a message of special tokens",
        path: CHAT,
        body: |count| {
            chat("messages", json!([{"role": "user", "content": "<|im_end|>".repeat(count)}]))
        },
        usual: 1_500,
        largest: 1_670_000,
    },
    Input {
        name: "messages",
        path: CHAT,
        body: |count| {
            chat("messages", vec![json!({"role": "user", "content": "Go on."}); count].into())
        },
        usual: 1_000,
        largest: 52_000,
    },
    Input {
        name: "token ids",
        path: "/v1/completions",
        body: |count| json!({"prompt": vec![9; count], "max_tokens": 1, "seed": 0}),
        usual: 13_000,
        largest: 2_000_000,
    },
    Input {
        name: "unknown fields",
        path: CHAT,
        body: |count| {
            let fields = (0..count).map(|n| (format!("field{n}"), json!(1)));
            fields
                .chain(
                    hello()
                        .as_object()
                        .into_iter()
                        .flatten()
                        .map(|(name, value)| (name.clone(), value.clone())),
                )
                .collect()
        },
        usual: 1_000,
        largest: 260_000,
    },
    Input { name: "tools", path: CHAT, body: tools, usual: 50, largest: 512 },
    Input {
        name: "optional properties",
        path: CHAT,
        body: |count| form(json!({"type": "object", "properties": properties(count)})),
        usual: 100,
        largest: 9_500,
    },
    Input {
        name: "required properties",
        path: CHAT,
        body: |count| {
            let names = Vec::from_iter((0..count).map(|n| format!("p{n}")));
            form(json!({"type": "object", "properties": properties(count), "required": names}))
        },
        usual: 500,
        largest: 7_000,
    },
    Input {
        name: "an enum's values",
        path: CHAT,
        body: |count| form(json!({"enum": Vec::from_iter((0..count).map(|n| format!("v{n}")))})),
        usual: 1_000,
        largest: 29_000,
    },
    Input {
        name: "a pattern's classes",
        path: CHAT,
        body: |count| {
            form(json!({"type": "string", "pattern": format!("^{}$", ".".repeat(count))}))
        },
        usual: 220,
        largest: 2_300,
    },
    Input { name: "a union's options", path: CHAT, body: union, usual: 200, largest: 3_500 },
];
