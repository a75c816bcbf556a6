//! `TANDEM_` variables: one for each flag, and what is said of any other.

use std::collections::BTreeSet;

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, Command};

const PREFIX: &str = "TANDEM_";

/// Has every `--some-flag` fall back on the variable `TANDEM_SOME_FLAG`.
pub fn attach(command: Command) -> Command {
    let with_variable = |arg: Arg| {
        let Some(flag) = arg.get_long() else { return arg };
        let variable = format!("{PREFIX}{}", flag.to_uppercase().replace('-', "_"));
        match arg.get_action() {
            ArgAction::SetTrue => arg.env(variable).value_parser(BoolishValueParser::new()),
            _ => arg.env(variable),
        }
    };
    command.mut_args(with_variable).mut_subcommands(attach)
}

/// Those of all commands, since one environment may serve several.
fn known(command: &Command) -> BTreeSet<String> {
    let own = command.get_arguments().filter_map(|arg| Some(arg.get_env()?.to_str()?.to_owned()));
    own.chain(command.get_subcommands().flat_map(known)).collect()
}

/// Whether Kubernetes has set it, for a Service whose name starts with `tandem`.
fn is_service_link(name: &str, all: &BTreeSet<String>) -> bool {
    let services = all.iter().filter_map(|other| other.strip_suffix("_SERVICE_HOST"));
    let mut rests = services.filter_map(|service| name.strip_prefix(service));
    rests.any(|rest| rest == "_PORT" || rest.starts_with("_PORT_") || rest.starts_with("_SERVICE_"))
}

/// Refuses a name that is a slip of the hand from a right one, since a lost key or limit must not go
/// unnoticed. Others may be meant for some script, and get a warning each.
pub fn check(
    command: &Command,
    set: impl IntoIterator<Item = String>,
) -> Result<Vec<String>, String> {
    let set = BTreeSet::from_iter(set.into_iter().filter(|name| name.starts_with(PREFIX)));
    let mut known = known(command);
    known.insert(tandem_launch::logs::FILTER_VARIABLE.into());
    let judge = |name: &String| {
        let given = name[PREFIX.len()..].chars().take(100).collect::<String>().to_uppercase();
        let slips = |right: &&String| strsim::damerau_levenshtein(&given, &right[PREFIX.len()..]);
        let likeness = |right: &&String| strsim::jaro_winkler(&given, &right[PREFIX.len()..]);
        if let Some(right) =
            known.iter().min_by_key(slips).filter(|right| slips(right) <= (given.len() / 3).min(2))
        {
            return Err(format!(
                "{name:?} is no variable of Tandem's; set {right} instead, or unset it"
            ));
        }
        let longer = known.iter().filter(|right| right.ends_with(&format!("_{given}")));
        let nearest = (longer.min_by_key(|right| right.len()))
            .or_else(|| known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))));
        Ok(format!(
            "{name:?} is no variable of Tandem's, and is ignored; the nearest is {}",
            nearest.expect("there are flags")
        ))
    };
    set.difference(&known).filter(|name| !is_service_link(name, &set)).map(judge).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(names: &str) -> Result<Vec<String>, String> {
        check(&crate::args::command(), names.split_whitespace().map(String::from))
    }

    #[test]
    fn a_slip_is_refused_and_a_stranger_is_warned_of() {
        for (wrong, right) in [
            ("API_KYE", "API_KEY"),
            ("MODELS", "MODEL"),
            ("kv_memory", "KV_MEMORY"),
            ("LOGS", "LOG"),
        ] {
            let refusal = verdict(&format!("TANDEM_{wrong}")).unwrap_err();
            assert!(refusal.contains(&format!("set TANDEM_{right} instead")), "{refusal}");
        }
        assert!(verdict("TANDEM_THREAD_COUNT").unwrap()[0].ends_with("nearest is TANDEM_THREADS"));
        assert!(verdict("TANDEM_KEY").unwrap()[0].ends_with("nearest is TANDEM_API_KEY"));
        assert_eq!(verdict("TANDEM_ TANDEM_HOME TANDEM_VERSION TANDEM_PORT").unwrap().len(), 4);
    }

    #[test]
    fn the_variables_of_other_commands_and_of_kubernetes_pass_in_silence() {
        let links = "TANDEM_SERVICE_HOST TANDEM_SERVICE_PORT TANDEM_SERVICE_PORT_HTTP TANDEM_PORT \
                     TANDEM_PORT_8000_TCP_ADDR TANDEM_ETCD_SERVICE_HOST TANDEM_ETCD_PORT";
        assert_eq!(
            verdict(&format!("{links} TANDEM_RATE TANDEM_MEMORY TANDEM_LOG PATH")),
            Ok(vec![])
        );
    }
}
