//! Holds each key to the rate limits in the policy. Each router counts its own requests.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tandem_domain::KeyName;
use tandem_placement::{Rule, Scope, View};
use tokio::sync::watch;

use crate::error::{ErrorKind, RouterError};

/// A leaky bucket that holds a minute's worth.
#[derive(Default)]
struct Bucket {
    per_minute: Option<NonZero<u64>>,
    /// Above the limit, once answers have gone on past it.
    used: f64,
}

impl Bucket {
    fn drain(&mut self, seconds: f64) {
        let left = |limit: NonZero<u64>| self.used - seconds * limit.get() as f64 / 60.0;
        self.used = self.per_minute.map_or(0.0, left).max(0.0);
    }

    /// Its limit, and the seconds until it has room for one more, if it has none now.
    fn wait(&self) -> Option<(NonZero<u64>, f64)> {
        let limit = self.per_minute?;
        let excess = self.used + 1.0 - limit.get() as f64;
        (excess > 0.0).then(|| (limit, 60.0 * excess / limit.get() as f64))
    }
}

/// What one name has used.
struct Account {
    tokens: Bucket,
    requests: Bucket,
    drained: Instant,
}

impl Account {
    fn new(now: Instant) -> Self {
        Self { tokens: Bucket::default(), requests: Bucket::default(), drained: now }
    }

    /// Negative amounts are given back.
    fn charge(&mut self, now: Instant, tokens: f64, requests: f64) {
        let seconds = (now - std::mem::replace(&mut self.drained, now)).as_secs_f64();
        for (bucket, amount) in [(&mut self.tokens, tokens), (&mut self.requests, requests)] {
            bucket.drain(seconds);
            bucket.used = (bucket.used + amount).max(0.0);
        }
    }

    fn check(&mut self, now: Instant, name: &KeyName, rule: &Rule) -> Result<(), RouterError> {
        self.charge(now, 0.0, 0.0);
        self.tokens.per_minute = rule.tokens_per_minute;
        self.requests.per_minute = rule.requests_per_minute;
        let waits = [(&self.tokens, "tokens"), (&self.requests, "requests")]
            .map(|(bucket, unit)| bucket.wait().map(|(limit, seconds)| (seconds, limit, unit)));
        let longest = waits.into_iter().flatten().max_by(|a, b| a.0.total_cmp(&b.0));
        let Some((seconds, limit, unit)) = longest else { return Ok(()) };
        let retry_after = Duration::from_millis((seconds * 1e3).ceil() as u64);
        Err(ErrorKind::RateLimited { retry_after }.error(format!(
            "the API key {name} is over its rate limit of {limit} {unit} a minute; try again in {seconds:.1} s"
        )))
    }
}

pub struct RateLimiter {
    policy: watch::Receiver<View>,
    /// Of the names that have a limit.
    accounts: Mutex<HashMap<KeyName, Arc<Mutex<Account>>>>,
}

/// A request's way to charge its key.
pub struct Allowance {
    account: Arc<Mutex<Account>>,
    /// The prompt tokens that it has been charged.
    prompt_tokens: AtomicI64,
}

impl RateLimiter {
    pub fn new(policy: watch::Receiver<View>) -> Self {
        Self { policy, accounts: Mutex::default() }
    }

    /// What the policy says of the keys with this name now.
    pub fn rule(&self, name: &KeyName) -> Rule {
        self.policy.borrow().policy.rule(&Scope::Key(name.clone()))
    }

    /// Whether [`Self::admit`] would take a request. It saves tokenizing one in vain.
    pub fn check(&self, name: &KeyName) -> Result<(), RouterError> {
        let Some((account, rule)) = self.account(name) else { return Ok(()) };
        account.lock().check(Instant::now(), name, &rule)
    }

    /// Takes a request of any size while its key has anything left, and charges its prompts.
    /// A key with no limit needs no allowance.
    pub fn admit(
        &self,
        name: &KeyName,
        prompt_tokens: u64,
    ) -> Result<Option<Allowance>, RouterError> {
        let Some((account, rule)) = self.account(name) else { return Ok(None) };
        let mut locked = account.lock();
        let now = Instant::now();
        locked.check(now, name, &rule)?;
        locked.charge(now, prompt_tokens as f64, 1.0);
        drop(locked);
        Ok(Some(Allowance { account, prompt_tokens: AtomicI64::new(prompt_tokens as i64) }))
    }

    fn account(&self, name: &KeyName) -> Option<(Arc<Mutex<Account>>, Rule)> {
        let rule = Some(self.rule(name)).filter(Rule::has_rate_limit)?;
        let mut accounts = self.accounts.lock();
        if !accounts.contains_key(name) {
            accounts.retain(|other, _| self.rule(other).has_rate_limit());
            accounts.insert(name.clone(), Arc::new(Mutex::new(Account::new(Instant::now()))));
        }
        Some((Arc::clone(&accounts[name]), rule))
    }
}

impl Allowance {
    pub fn charge_generated(&self, tokens: u64) {
        self.charge(tokens as f64, 0.0);
    }

    /// A negative amount takes back a part of an earlier refund.
    pub fn refund_cached(&self, tokens: i64) {
        self.prompt_tokens.fetch_sub(tokens, Ordering::Relaxed);
        self.charge(-(tokens as f64), 0.0);
    }

    /// For a request that no node has served.
    pub fn refund_request(&self) {
        self.charge(-(self.prompt_tokens.swap(0, Ordering::Relaxed) as f64), -1.0);
    }

    fn charge(&self, tokens: f64, requests: f64) {
        self.account.lock().charge(Instant::now(), tokens, requests);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The requests of so many `tokens` that get through in ten minutes, for a client that heeds each refusal.
    fn served(rule: Rule, tokens: f64) -> usize {
        let start = Instant::now();
        let mut account = Account::new(start);
        // An idle hour saves no more than a minute does.
        let mut now = start + Duration::from_secs(3600);
        let end = now + Duration::from_secs(600);
        let request = || {
            if let Err(error) = account.check(now, &KeyName::default(), &rule) {
                now += error.kind.retry_after().unwrap();
                account.check(now, &KeyName::default(), &rule).expect("it has waited as told");
            }
            account.charge(now, tokens, 1.0);
            (now < end).then_some(())
        };
        std::iter::from_fn(request).count()
    }

    #[test]
    fn a_request_that_is_turned_away_gets_back_only_what_it_was_still_charged() {
        let account = Arc::new(Mutex::new(Account::new(Instant::now())));
        account.lock().tokens = Bucket { per_minute: NonZero::new(1), used: 5000.0 };
        let allowance = Allowance { account: Arc::clone(&account), prompt_tokens: 1000.into() };
        allowance.refund_cached(900);
        allowance.refund_request();
        assert_eq!((account.lock().tokens.used / 10.0).round(), 400.0);
    }

    #[test]
    fn a_key_gets_a_minutes_worth_at_once_and_then_the_rate_of_its_tighter_limit() {
        let rule = |tokens, requests| Rule {
            tokens_per_minute: NonZero::new(tokens),
            requests_per_minute: NonZero::new(requests),
            ..Rule::default()
        };
        assert_eq!(served(rule(1000, 0), 70.0), 11 * 1000 / 70 + 1);
        assert_eq!(served(rule(1000, 0), 3000.0), 4);
        assert_eq!(served(rule(1000, 7), 70.0), 11 * 7 - 1);
    }
}
