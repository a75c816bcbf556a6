//! Templates that leave out or refuse some orders of roles.

use serde_json::json;
use tandem_text::Message;

use crate::model::{Request, call, say, tokenizer};

fn prompt(template: &str, messages: Vec<Message>) -> String {
    let tokenizer = tokenizer(template, &[]);
    let mut request = Request::new(&tokenizer, Vec::new());
    request.conversation.messages = messages;
    request.prompt().text()
}

#[test]
fn no_system_message_is_lost_whichever_of_them_a_template_shows() {
    let all = "{% for m in messages %}|{{ m.role }}:{{ m.content }}{% endfor %}";
    let others = all.replace("messages", "messages if m.role != 'system'");
    let one = |which: &str| {
        let system = format!("messages | selectattr('role', 'eq', 'system') | {which}");
        format!("|system:{{{{ ({system}).content }}}}{others}")
    };
    let messages = [("system", "A"), ("developer", "B"), ("user", "?"), ("system", "C")];
    let messages = Vec::from(messages.map(|(role, text)| say(role, text)));
    assert_eq!(prompt(all, messages.clone()), "|system:A|system:B|user:?|system:C");
    for which in ["first", "last"] {
        assert_eq!(prompt(&one(which), messages.clone()), "|system:A\n\nB|user:?|user:C");
    }
}

#[test]
fn a_user_may_follow_a_result_where_roles_have_to_alternate() {
    let template = "\
{%- for m in messages %}
  {{- raise_exception('roles must alternate') if (m.role == 'user') != (loop.index0 % 2 == 0) }}
{%- endfor %}{{ messages[-1].content }}";
    let caller = Message { tool_calls: vec![call("a", "now", json!({}))], ..say("assistant", "") };
    let messages = vec![say("user", "?"), caller, say("tool", "noon"), say("user", "Go on.")];
    assert_eq!(prompt(template, messages), "<tool_response>\nnoon\n</tool_response>\nGo on.");
}

#[test]
fn an_agents_instructions_and_context_fit_a_template_that_refuses_their_order() {
    let shown = "|{{ m.role }}:{{ m.content }}{% endfor %}";
    let system_first = format!(
        "{{% for m in messages %}}{{{{ raise_exception('late') if m.role == 'system' and not loop.first }}}}{shown}"
    );
    let alternating = format!(
        "{{% for m in messages %}}{{{{ raise_exception('order') if m.role != ['user', 'assistant'][loop.index0 % 2] }}}}{shown}"
    );
    let messages = [("developer", "A"), ("developer", "B"), ("user", "C"), ("user", "?")];
    let first = Vec::from(messages.map(|(role, text)| say(role, text)));
    let later = [say("assistant", "!"), say("developer", "D"), say("user", "?")];
    let second = [&first[..], &later].concat();
    for (template, want) in
        [(system_first, "|system:A\n\nB|user:C|user:?"), (alternating, "|user:A\n\nB\n\nC\n\n?")]
    {
        assert_eq!(prompt(&template, first.clone()), want);
        assert!(
            prompt(&template, second.clone()).starts_with(&format!("{want}|assistant:!|user:D"))
        );
    }
}
