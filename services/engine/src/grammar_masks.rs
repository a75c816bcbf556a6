//! Follows many sequences' grammars side by side. On one thread, the masks of a large batch take longer than a
//! GPU's step.

use std::collections::HashMap;

use rayon::prelude::*;
use tandem_domain::{DraftPath, SeqId, TokenId};

use crate::LogitsProcessor;

/// For fewer grammars, waking another thread takes as long as their masks.
const GRAMMARS_PER_TASK: usize = 4;

pub type Processors = HashMap<SeqId, LogitsProcessor>;

/// Brings each of the sequences' processors up to its tokens, with the mask that follows them.
pub fn update_tokens(processors: &mut Processors, sequences: &[(SeqId, &[TokenId])]) {
    let edited = sequences.iter().filter(|(seq, _)| processors.contains_key(seq));
    let jobs = edited.copied().collect();
    run(processors, jobs, LogitsProcessor::update_tokens);
}

/// Whether each path could be accepted. The masks along it are kept for the rest of the step.
pub fn are_viable(processors: &mut Processors, paths: &[DraftPath]) -> Vec<bool> {
    let mut verdicts = vec![true; paths.len()];
    let mut jobs = HashMap::<_, Vec<_>>::new();
    for (path, verdict) in paths.iter().zip(&mut verdicts) {
        jobs.entry(path.seq).or_default().push((&path.tokens, verdict));
    }
    run(processors, jobs, |processor, paths| {
        for (tokens, verdict) in paths {
            *verdict = processor.is_viable(tokens);
        }
    });
    verdicts
}

/// Calls `work` for each of the `jobs` whose sequence has a processor.
fn run<Job: Send>(
    processors: &mut Processors,
    mut jobs: HashMap<SeqId, Job>,
    work: impl Fn(&mut LogitsProcessor, Job) + Sync,
) {
    let tasks = if jobs.len() == 1 {
        // The scheduler asks for single paths too, and each would otherwise visit every processor.
        let (seq, job) = jobs.drain().next().expect("there is one");
        Vec::from_iter(processors.get_mut(&seq).map(|processor| (processor, job)))
    } else {
        let with_job = |(seq, processor)| Some((processor, jobs.remove(seq)?));
        processors.iter_mut().filter_map(with_job).collect()
    };
    let grammars = tasks.iter().filter(|(processor, _)| processor.has_grammar()).count();
    if grammars >= 2 * GRAMMARS_PER_TASK && rayon::current_num_threads() > 1 {
        let tasks = tasks.into_par_iter().with_min_len(GRAMMARS_PER_TASK);
        tasks.for_each(|(processor, job)| work(processor, job));
    } else {
        tasks.into_iter().for_each(|(processor, job)| work(processor, job));
    }
}
