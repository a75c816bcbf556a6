//! What both fronts offer, in the messages of `tandem.v1`.

use std::num::NonZero;
use std::sync::Arc;

use prost::Message;
use tandem_domain::TokenId;
use tandem_proto::v1::generate_event::Event;
use tandem_proto::v1::tokenize_request::Prompt;
use tandem_proto::v1::{DetokenizeRequest, GenerateEvent, GenerateRequest, GenerateResponse};
use tandem_proto::v1::{TokenizeRequest, TokenizeResponse, ToolCallDelta, generate_request};
use tandem_telemetry::{Kind, Vitals};
use tandem_text::TextError;
use tandem_trust::Caller;
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};
use tonic::Status;

use crate::closing::Closing;
use crate::conversation;
use crate::directory::Directory;
use crate::meters::Meters;
use crate::observation::Observation;
use crate::refusal::{self, invalid};
use crate::session::Session;
use crate::validate::{Valid, validate};

/// Work on this many bytes or more waits for a turn, so that it cannot take all cores and memory.
pub const HEAVY_BYTES: usize = 64 << 10;
/// A prompt may have this many tokens and still be tokenized, whatever the context.
const MAX_TOKENIZED: usize = 1 << 20;
/// Tokens, rivals included, in a response that is not streamed.
const MAX_LISTED: usize = 1 << 21;
/// The bytes of requests that are being parsed or tokenized, or wait for that, and the least that each counts.
const INTAKE_BYTES: usize = 512 << 20;
const LEAST_INTAKE: usize = INTAKE_BYTES / 4096;
/// Events that wait for the client. Beyond them, tokens wait on the node.
const BACKLOG: usize = 32;

#[derive(Clone)]
pub struct Service {
    pub directory: Arc<Directory>,
    pub closing: Closing,
    pub vitals: Vitals,
    pub meters: Arc<Meters>,
    intake: Arc<Semaphore>,
    heavy_turns: Arc<Semaphore>,
    /// A grammar can be costly however short it is.
    grammar_turns: Arc<Semaphore>,
}

/// A request that runs for as long as this is kept.
pub struct Running {
    events: mpsc::Receiver<Result<GenerateEvent, Status>>,
    /// Answers in all, and to each prompt.
    pub answers: usize,
    pub choices: usize,
    unfinished: usize,
}

impl Service {
    pub fn new(directory: Arc<Directory>) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let [heavy_turns, grammar_turns] =
            [2, 4].map(|least| Arc::new(Semaphore::new(cores.max(least))));
        let vitals = Vitals::default();
        let meters = Arc::new(Meters::new(&vitals, directory.targets));
        let (seen, own) = (Arc::clone(&directory), Arc::clone(&meters));
        vitals.consult(move |sheet| own.describe(&seen, sheet));
        Self {
            directory,
            closing: Closing::default(),
            vitals,
            meters,
            intake: Arc::new(Semaphore::new(INTAKE_BYTES)),
            heavy_turns,
            grammar_turns,
        }
    }

    /// Why no request can be served, if none can.
    pub fn health(&self) -> Result<(), Status> {
        self.closing.check()?;
        match self.directory.models().is_empty() {
            true => Err(Status::unavailable("no decode node is available")),
            false => Ok(()),
        }
    }

    /// A place in the queue for a request of this size, unless that is full.
    pub fn take_in(&self, bytes: usize) -> Result<SemaphorePermit<'_>, Status> {
        let full = |_| refusal::overloaded("the router has too many prompts to read", 1000);
        self.intake.try_acquire_many(bytes.max(LEAST_INTAKE) as u32).map_err(full)
    }

    /// Does work on `bytes` bytes on a thread that may block.
    pub async fn aside<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let turn = match bytes >= HEAVY_BYTES {
            true => Arc::clone(&self.heavy_turns).acquire_owned().await.ok(),
            false => None,
        };
        let done = tokio::task::spawn_blocking(move || (work(), turn).0).await;
        done.map_err(|error| Status::internal(error.to_string()))?
    }

    pub async fn generate(
        &self,
        (caller, mut observation): (Caller, Observation),
        message: GenerateRequest,
    ) -> Result<Running, Status> {
        let admitted = self.closing.admit();
        let valid = self.validate(caller, message, &mut observation).await;
        let valid = valid.inspect_err(|status| observation.note_fault(status))?;
        observation.note_valid(&valid);
        let ((events, receiver), choices) = (mpsc::channel(BACKLOG), valid.choices as usize);
        let (directory, answers) = (Arc::clone(&self.directory), valid.questions.len() * choices);
        let is_taken = Default::default();
        tokio::spawn(Session { observation, admitted, directory, valid, events, is_taken }.run());
        Ok(Running { events: receiver, answers, choices, unfinished: answers })
    }

    async fn validate(
        &self,
        caller: Caller,
        message: GenerateRequest,
        observation: &mut Observation,
    ) -> Result<Valid, Status> {
        let _span = observation.origin.span.child("tokenize", Kind::Internal);
        let _queued = self.take_in(message.encoded_len())?;
        let (serving, model) = self.directory.serving(&message.model)?;
        observation.model.clone_from(&serving.info.names[0]);
        let has_tools = matches!(&message.prompt, Some(generate_request::Prompt::Chat(chat)) if !chat.tools.is_empty());
        let turn = match has_tools || message.structure.is_some() {
            true => Arc::clone(&self.grammar_turns).acquire_owned().await.ok(),
            false => None,
        };
        self.aside(message.encoded_len(), move || {
            (validate(message, caller, &serving, &model), turn).0
        })
        .await
    }

    pub async fn tokenize(&self, message: TokenizeRequest) -> Result<TokenizeResponse, Status> {
        let (serving, model) = self.directory.serving(&message.model)?;
        let (context, _queued) =
            (serving.info.limits.context, self.take_in(message.encoded_len())?);
        let tokenize = self.aside(message.encoded_len(), move || {
            let (text, specials) = match message.prompt {
                None => {
                    return Err(invalid(
                        "prompt",
                        "there is nothing to tokenize; send a prompt or messages",
                    ));
                }
                Some(Prompt::Text(text)) => (text, true),
                Some(Prompt::Chat(chat)) => {
                    let prompt = model.tokenizer.render(&conversation::read(chat)?.0);
                    (prompt.map_err(|error| invalid("messages", error))?.text, false)
                }
            };
            let specials = message.add_special_tokens.unwrap_or(specials);
            let tokens = model
                .tokenizer
                .encode(&text, specials, context.max(MAX_TOKENIZED))
                .map_err(|error| match error {
                    TextError::TooLong { bytes, .. } => TextError::TooLong { context, bytes },
                    error => error,
                });
            Ok(tokens
                .map_err(|error| refusal::of_text("prompt", error))?
                .iter()
                .map(|token| token.0)
                .collect())
        });
        Ok(TokenizeResponse { ids: tokenize.await?, context: context as u32 })
    }

    pub async fn detokenize(&self, message: DetokenizeRequest) -> Result<String, Status> {
        let (serving, model) = self.directory.serving(&message.model)?;
        let most = serving.info.limits.context.max(MAX_TOKENIZED);
        if message.ids.len() > most {
            return Err(invalid(
                "ids",
                format!("there are {} tokens; send {most} or fewer", message.ids.len()),
            ));
        }
        let _queued = self.take_in(size_of_val(&message.ids[..]))?;
        let decode = self.aside(message.ids.len(), move || {
            let tokens = Vec::from_iter(message.ids.into_iter().map(TokenId));
            serving
                .info
                .limits
                .check_ids("ids", tokens.iter().copied())
                .map_err(refusal::of_request)?;
            Ok(model.tokenizer.decode(&tokens))
        });
        decode.await
    }
}

impl Running {
    /// The next event, or `None` once every answer has finished. An error is the last.
    pub async fn next(&mut self) -> Result<Option<GenerateEvent>, Status> {
        if self.unfinished == 0 {
            return Ok(None);
        }
        let event = self
            .events
            .recv()
            .await
            .ok_or_else(|| Status::unavailable("the router is stopping"))??;
        self.unfinished -= usize::from(matches!(event.event, Some(Event::Finished(_))));
        Ok(Some(event))
    }

    /// Waits for all answers. Their tokens are left out unless they are `wanted`.
    pub async fn gather(mut self, wanted: bool) -> Result<Vec<GenerateResponse>, Status> {
        let (mut answers, mut listed) = (vec![GenerateResponse::default(); self.answers], 0);
        while let Some(GenerateEvent { event: Some(event), answer }) = self.next().await? {
            let tokens = match &event {
                Event::PromptLogprobs(scores) => &scores.tokens[..],
                Event::Delta(delta) if wanted => &delta.tokens,
                _ => &[],
            };
            listed += tokens.iter().map(|token| 1 + token.top.len()).sum::<usize>();
            if listed > MAX_LISTED {
                let message = format!(
                    "the response would list more than {MAX_LISTED} tokens; stream it, or ask for less"
                );
                return Err(Status::out_of_range(message));
            }
            let answer = &mut answers[answer as usize];
            match event {
                Event::Started(started) => answer.started = Some(started),
                Event::PromptLogprobs(scores) => answer.prompt_logprobs.extend(scores.tokens),
                Event::Finished(finished) => answer.finished = Some(finished),
                Event::Delta(delta) => {
                    answer.text += &delta.text;
                    answer.reasoning += &delta.reasoning;
                    answer.tokens.extend(delta.tokens.into_iter().filter(|_| wanted));
                    for ToolCallDelta { index, call } in delta.tool_calls {
                        match answer.tool_calls.get_mut(index as usize) {
                            Some(begun) => begun.arguments.extend(call.map(|call| call.arguments)),
                            None => answer.tool_calls.extend(call),
                        }
                    }
                }
            }
        }
        Ok(answers)
    }
}
