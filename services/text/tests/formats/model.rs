//! A tokenizer with a template, and one request's way through it.

use serde_json::{Value, json};
use tandem_domain::{Constraint, TokenId};
use tandem_text::*;

/// The end token of every model here.
pub const EOS: &str = "<eos>";

/// A tokenizer with a token for each byte, for each pair of ASCII characters and for each of `specials`.
pub fn tokenizer(template: &str, specials: &[&str]) -> Tokenizer {
    tokenizer_with_unflagged(template, specials, &[])
}

/// A [`tokenizer`] that also has added tokens which are not flagged as special.
pub fn tokenizer_with_unflagged(
    template: &str,
    specials: &[&str],
    unflagged: &[&str],
) -> Tokenizer {
    let printable = || (' '..='~').chain(['\n']);
    let pairs = printable().flat_map(|first| printable().map(move |next| format!("{first}{next}")));
    let tokens = (0..=255).map(|byte| format!("<0x{byte:02X}>")).chain(pairs);
    let vocab: serde_json::Map<_, _> = tokens.zip(0..).map(|(t, id)| (t, json!(id))).collect();
    let added =
        [EOS].iter().chain(specials).chain(unflagged).zip(vocab.len()..).map(|(token, id)| {
            let is_special = !unflagged.contains(token);
            json!({"id": id, "content": token, "special": is_special, "single_word": false,
            "lstrip": false, "rstrip": false, "normalized": !is_special})
        });
    let file = json!({
        "added_tokens": Vec::from_iter(added),
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
    });
    let assets =
        TextAssets::new(file.to_string(), Some(template.into()), &Value::Null, &Value::Null);
    Tokenizer::new(&assets).unwrap()
}

pub fn say(role: &str, content: &str) -> Message {
    Message { role: role.into(), content: content.into(), ..Message::default() }
}

pub fn call(id: &str, name: &str, arguments: Value) -> ToolCall {
    ToolCall { id: id.into(), name: name.into(), arguments }
}

pub fn tool(name: &str, parameters: Value) -> Tool {
    Tool { name: name.into(), parameters: Some(parameters), ..Tool::default() }
}

/// `tide`, which requires a whole number `n`, and `now`, which takes nothing.
pub fn tools() -> Vec<Tool> {
    let schema = json!({"properties": {"n": {"type": "integer"}}, "required": ["n"]});
    vec![tool("tide", schema), Tool { name: "now".into(), ..Tool::default() }]
}

/// What a client makes of an answer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reply {
    pub reasoning: String,
    pub content: String,
    /// The name and the arguments of each.
    pub calls: Vec<[String; 2]>,
}

pub fn reply(reasoning: &str, content: &str, calls: &[[&str; 2]]) -> Reply {
    let calls = calls.iter().map(|call| call.map(String::from)).collect();
    Reply { reasoning: reasoning.into(), content: content.into(), calls }
}

impl Reply {
    pub fn of(output: &mut OutputProcessor) -> Self {
        let mut reply = Self::default();
        for part in output.take_parts() {
            match part {
                Part::Reasoning(text) => reply.reasoning += &text,
                Part::Content(text) => reply.content += &text,
                Part::Call(name) => reply.calls.push([name, String::new()]),
                Part::Arguments(text) => reply.calls.last_mut().unwrap()[1] += &text,
            }
        }
        reply
    }
}

#[derive(Clone)]
pub struct Request<'a> {
    pub tokenizer: &'a Tokenizer,
    pub conversation: Conversation,
    pub structure: Option<Structure>,
    pub is_required: bool,
    pub is_parallel: bool,
    pub stops: Vec<String>,
}

impl<'a> Request<'a> {
    /// One question, with these tools on offer.
    pub fn new(tokenizer: &'a Tokenizer, tools: Vec<Tool>) -> Self {
        let messages = vec![say("user", "?")];
        Self {
            tokenizer,
            conversation: Conversation { messages, tools, ..Conversation::default() },
            structure: None,
            is_required: false,
            is_parallel: true,
            stops: Vec::new(),
        }
    }

    pub fn with_variable(mut self, name: &str, value: Value) -> Self {
        self.conversation.variables.insert(name.into(), value);
        self
    }

    pub fn with_strict_tools(mut self) -> Self {
        self.conversation.tools.iter_mut().for_each(|tool| tool.is_strict = true);
        self
    }

    pub fn prompt(&self) -> Prompt {
        self.tokenizer.render(&self.conversation).unwrap()
    }

    /// How often the prompt has this special token.
    pub fn count_in_prompt(&self, token: &str) -> usize {
        let tokens = self.tokenizer.encode_chat(&self.prompt(), false, 9999).unwrap();
        tokens.into_iter().filter(|id| Some(*id) == self.tokenizer.id_of(token)).count()
    }

    pub fn demands(&self) -> Demands<'_> {
        let Prompt { thinking, format, .. } = self.prompt();
        let tools = &self.conversation.tools;
        let calling = (!tools.is_empty()).then_some(Calling {
            tools,
            format,
            is_required: self.is_required,
            is_parallel: self.is_parallel,
            is_subset: false,
        });
        Demands { thinking, structure: self.structure.as_ref(), calling }
    }

    pub fn encode(&self, text: &str) -> Vec<TokenId> {
        self.tokenizer.encode(text, false, 99_999).unwrap()
    }

    /// The text in single bytes, and in tokens that join random neighbours.
    fn tokenizations(&self, text: &str) -> Vec<Vec<TokenId>> {
        let single = self.encode(text);
        let mut rng = fastrand::Rng::with_seed(1);
        let mut join_some = || {
            let mut tokens = Vec::<TokenId>::new();
            for token in &single {
                let last = tokens.last().map_or(&[][..], |last| self.tokenizer.bytes(*last));
                let both = [last, self.tokenizer.bytes(*token)].concat();
                let is_pair = both.len() == 2 && rng.u8(..4) > 0;
                match self.tokenizer.id_of(&String::from_utf8_lossy(&both)).filter(|_| is_pair) {
                    Some(pair) => *tokens.last_mut().unwrap() = pair,
                    None => tokens.push(*token),
                }
            }
            tokens
        };
        let mut all = Vec::from_iter((0..4).map(|_| join_some()));
        all.push(single);
        all
    }

    fn end_tokens(&self) -> Vec<TokenId> {
        let names = [EOS, "<|call|>", "<|return|>"];
        names.into_iter().filter_map(|name| self.tokenizer.id_of(name)).collect()
    }

    /// Reads tokens as a router does. They are cut off unless the last is an end token.
    pub fn process(&self, tokens: &[TokenId]) -> OutputProcessor {
        let Demands { thinking, structure, calling } = self.demands();
        let matcher = StopMatcher::new(self.stops.clone()).unwrap();
        let mut output = OutputProcessor::new(
            Detokenizer::continuing(Specials::Marks),
            Stops { matcher, min_tokens: 0, includes_stop: false },
            ReplyParser::new(thinking, calling, structure.is_some()),
        );
        for token in tokens {
            output.push(self.tokenizer, *token, self.end_tokens().contains(token));
            if output.is_over() {
                break;
            }
        }
        output.finish();
        output
    }

    /// The reply for a model's text, which is the same in every tokenization.
    pub fn read(&self, text: &str) -> Reply {
        let read = |tokens: &Vec<TokenId>| Reply::of(&mut self.process(tokens));
        let replies = Vec::from_iter(self.tokenizations(text).iter().map(read));
        assert!(replies.iter().all(|reply| *reply == replies[0]), "{text}: {replies:?}");
        replies[0].clone()
    }

    pub fn constrained(&self) -> Constrained<'_> {
        let vocab = self.tokenizer.vocab();
        Constrained {
            request: self,
            grammars: Grammars::new(self.tokenizer, vocab, &self.end_tokens()).unwrap(),
            lark: self.demands().grammar().unwrap().unwrap().lark,
        }
    }
}

/// A request with its grammar.
pub struct Constrained<'a> {
    request: &'a Request<'a>,
    grammars: Grammars,
    lark: String,
}

fn is_allowed(mask: &[u32], token: TokenId) -> bool {
    mask[token.0 as usize / 32] >> (token.0 % 32) & 1 == 1
}

impl Constrained<'_> {
    fn start(&self) -> Box<dyn Constraint> {
        self.grammars.start(&self.lark).unwrap()
    }

    /// Whether the model may write `text` and then end. Each token is first rolled back, as a rejected
    /// draft token is.
    pub fn allows(&self, text: &str) -> bool {
        let end = self.request.end_tokens()[0];
        let follows = |tokens: &Vec<TokenId>| {
            let mut place = self.start();
            let all_fit = tokens.iter().all(|token| {
                let fits = is_allowed(&place.allowed().unwrap(), *token);
                if fits {
                    place.push(*token).unwrap();
                    place.pop(1);
                    place.push(*token).unwrap();
                }
                fits
            });
            all_fit && is_allowed(&place.allowed().unwrap(), end)
        };
        let verdicts = Vec::from_iter(self.request.tokenizations(text)[3..].iter().map(follows));
        assert_eq!(verdicts[0], verdicts[1], "{text}");
        verdicts[0]
    }

    /// The reply of a model that writes random allowed `phrases`, or a random token where none is allowed.
    pub fn random_reply(&self, phrases: &[&str], rng: &mut fastrand::Rng) -> Reply {
        let ends = self.request.end_tokens();
        let phrases = Vec::from_iter(phrases.iter().map(|text| self.request.encode(text)));
        let mut place = self.start();
        let mut tokens = Vec::new();
        let mut planned = Vec::new();
        loop {
            assert!(tokens.len() < 9999, "{}", self.request.tokenizer.decode(&tokens));
            let mask = place.allowed().unwrap();
            if is_allowed(&mask, ends[0]) && rng.bool() {
                planned = vec![ends[0]];
            }
            if planned.last().is_none_or(|next| !is_allowed(&mask, *next)) {
                let fitting = Vec::from_iter(phrases.iter().filter(|p| is_allowed(&mask, p[0])));
                planned =
                    rng.choice(fitting).into_iter().flatten().rev().copied().collect::<Vec<_>>();
            }
            let token = planned.pop().unwrap_or_else(|| {
                let all = (0..self.request.tokenizer.vocab() as u32).map(TokenId);
                rng.choice(Vec::from_iter(all.filter(|token| is_allowed(&mask, *token)))).unwrap()
            });
            tokens.push(token);
            if ends.contains(&token) {
                return Reply::of(&mut self.request.process(&tokens));
            }
            place.push(token).unwrap();
        }
    }
}
