//! The tags of the families whose tool calls are XML.

pub(crate) const CALL_OPEN: &str = "<tool_call>";
pub(crate) const CALL_CLOSE: &str = "</tool_call>";

/// The tags of a call. One that a family lacks is empty.
#[derive(Debug)]
pub(crate) struct XmlSyntax {
    pub name_open: &'static str,
    pub name_close: &'static str,
    pub key_open: &'static str,
    pub key_close: &'static str,
    pub value_open: &'static str,
    pub value_close: &'static str,
    /// What stands before and after a value, and is no part of it.
    pub padding: &'static str,
    pub arguments_close: &'static str,
    /// Whether the template writes earlier calls with `None`, `True` and `False`.
    pub shows_python: bool,
}

/// `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`
pub(crate) const GLM: XmlSyntax = XmlSyntax {
    name_open: "",
    name_close: "",
    key_open: "<arg_key>",
    key_close: "</arg_key>",
    value_open: "<arg_value>",
    value_close: "</arg_value>",
    padding: "",
    arguments_close: CALL_CLOSE,
    shows_python: false,
};

/// `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`, each on a line.
pub(crate) const QWEN: XmlSyntax = XmlSyntax {
    name_open: "<function=",
    name_close: ">",
    key_open: "<parameter=",
    key_close: ">",
    value_open: "",
    value_close: "</parameter>",
    padding: "\n",
    arguments_close: "</function>",
    shows_python: true,
};
