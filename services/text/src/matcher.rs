//! Grammars, compiled by llguidance and followed token by token.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock, Mutex};

use llguidance::api::TopLevelGrammar;
use llguidance::earley::SlicedBiasComputer;
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use tandem_domain::{Constraint, TokenId};

use crate::harmony::tokens::DELIMITERS;
use crate::pieces::Kind;
use crate::{TextError, Tokenizer};

/// Compiled grammars that are kept for later requests.
const KEPT: usize = 16;
/// Compiling recurses as deep as a grammar nests, which its size bounds.
const STACK_BYTES: usize = 512 << 20;

/// llguidance's own errors quote the Lark text and its options, which the client never saw.
const UNCOMPILABLE: &str = "it is too complex, or has an anchor, a class or a word boundary that is not supported; simplify it";
const UNFOLLOWABLE: &str = "it is too complex to follow past this point, or allows nothing that the model can write; simplify it";

fn factory(vocabulary: &TokEnv, slices: &[String]) -> Result<ParserFactory, TextError> {
    let factory = ParserFactory::new(vocabulary, InferenceCapabilities::default(), slices);
    let mut factory = factory.map_err(|error| TextError::Tokenizer(error.to_string()))?;
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    // Each optional property that may come next takes two items, and some of the lexer's fuel.
    limits.max_items_in_row = 6_000;
    limits.step_max_items = 200_000;
    limits.step_lexer_fuel = 1_000_000;
    limits.initial_lexer_fuel = 4_000_000;
    Ok(factory)
}

fn compile(factory: &ParserFactory, grammar: &str) -> Result<Matcher, TextError> {
    let compile = || {
        let mut matcher =
            Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(grammar.into())));
        matcher.compute_mask_or_eos().ok().map(|_| matcher)
    };
    let matcher = std::thread::scope(|scope| {
        let thread =
            std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
        thread.ok()?.join().ok()?
    });
    matcher.ok_or_else(|| TextError::Grammar(UNCOMPILABLE.into()))
}

/// llguidance's word for a token that no text matches, and that a grammar may name.
fn special_token(name: &str) -> Vec<u8> {
    [&[TokTrie::SPECIAL_TOKEN_MARKER], name.as_bytes()].concat()
}

/// Compiles a grammar for no model in particular, to find its faults.
pub(crate) fn check(grammar: &str) -> Result<(), TextError> {
    static BYTES: LazyLock<ParserFactory> = LazyLock::new(|| {
        let bytes = (0..=u8::MAX).map(|byte| vec![byte]);
        let specials = DELIMITERS.into_iter().chain(["<eos>"]).map(special_token);
        let words = Vec::from_iter(bytes.chain(specials));
        let info = TokRxInfo::new(words.len() as u32, words.len() as u32 - 1);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&info, &words)));
        factory(&vocabulary, &[]).expect("it has no slices to fail")
    });
    compile(&BYTES, grammar).map(drop)
}

/// Compiles grammars for one model. Any tokens that spell an allowed text are allowed.
pub struct Grammars {
    factory: ParserFactory,
    /// The latest first.
    kept: Mutex<VecDeque<(String, Arc<Mutex<Matcher>>)>>,
}

impl Grammars {
    /// For the first `vocab` tokens, of which `ends` end an answer.
    pub fn new(tokenizer: &Tokenizer, vocab: usize, ends: &[TokenId]) -> Result<Self, TextError> {
        let ends = Vec::from_iter(ends.iter().map(|token| token.0));
        let no_end = || {
            TextError::Grammar("the model has no end token; give it one, or ask for no form".into())
        };
        let info = TokRxInfo::new(vocab as u32, *ends.first().ok_or_else(no_end)?);
        let words = tokenizer.pieces.all[..vocab].iter().zip(0..).map(|(piece, id)| {
            let is_text = piece.kind != Kind::Special && !ends.contains(&id);
            if is_text && !piece.bytes.starts_with(&[TokTrie::SPECIAL_TOKEN_MARKER]) {
                return piece.bytes.to_vec();
            }
            match DELIMITERS.iter().find(|name| name.as_bytes() == &*piece.bytes) {
                Some(name) => special_token(name),
                None => special_token(&format!("<{id}>")),
            }
        });
        let trie = TokTrie::from(&info, &Vec::from_iter(words)).with_eos_tokens(&ends);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        Ok(Self {
            factory: factory(&vocabulary, &SlicedBiasComputer::general_slices())?,
            kept: Mutex::default(),
        })
    }

    /// The place at the start of a grammar. It can take a while.
    pub fn start(&self, grammar: &str) -> Result<Box<dyn Constraint>, TextError> {
        let kept = || self.kept.lock().expect("nothing panics under this lock");
        let found =
            kept().iter().find(|(source, _)| source == grammar).map(|(_, start)| Arc::clone(start));
        let start =
            found.map_or_else(|| Ok(Arc::new(Mutex::new(compile(&self.factory, grammar)?))), Ok)?;
        let mut kept = kept();
        kept.retain(|(source, _)| source != grammar);
        kept.truncate(KEPT - 1);
        kept.push_front((grammar.into(), Arc::clone(&start)));
        drop(kept);
        Ok(Box::new(Place { matcher: copy(&start), start, tokens: Vec::new() }))
    }
}

/// A copy that shares no state, so that no other answer uses up its limits.
fn copy(start: &Mutex<Matcher>) -> Matcher {
    start.lock().expect("nothing panics under this lock").deep_clone()
}

struct Place {
    matcher: Matcher,
    start: Arc<Mutex<Matcher>>,
    tokens: Vec<u32>,
}

impl Place {
    /// A matcher never recovers from an error, and draft tokens use up its limits. So it is made anew,
    /// by the very steps that an answer with no draft takes.
    fn mended(&mut self) -> &mut Matcher {
        if self.matcher.is_error() {
            let mut matcher = copy(&self.start);
            let _ = self.tokens.iter().try_for_each(|token| {
                matcher.compute_mask_or_eos().and_then(|_| matcher.consume_token(*token))
            });
            self.matcher = matcher;
        }
        &mut self.matcher
    }
}

impl Constraint for Place {
    fn allowed(&mut self) -> Result<Vec<u32>, String> {
        let mask = self.mended().compute_mask_or_eos().map_err(|_| UNFOLLOWABLE)?;
        Ok(mask.as_slice().to_vec())
    }

    fn push(&mut self, token: TokenId) -> Result<(), String> {
        self.mended().consume_token(token.0).map_err(|_| UNFOLLOWABLE)?;
        self.tokens.push(token.0);
        Ok(())
    }

    fn pop(&mut self, count: usize) {
        self.tokens.truncate(self.tokens.len() - count);
        // llguidance keeps its last mask by a key that another path of the same length can share.
        if count > 0 && self.matcher.rollback(count).is_ok() {
            self.matcher.invalidate_bias_cache();
        }
    }
}
