//! Files as people save them, and rows that are bad.

use crate::{file, sessions};

/// Each request's time in milliseconds, and its tokens in and out.
fn read(content: impl AsRef<[u8]>, flags: &str) -> Result<Vec<(u32, u32, u32)>, String> {
    let file = file(content);
    let all = sessions(&format!("--workload {} {flags}", file.path().display()))
        .map_err(|error| error.0)?;
    let rows = all.iter().map(|s| {
        (
            (s.at.unwrap() * 1e3).round() as u32,
            s.turns[0].input.segments().iter().map(|one| one.len).sum(),
            s.turns[0].output,
        )
    });
    Ok(rows.collect())
}

const WANT: [(u32, u32, u32); 3] = [(0, 374, 44), (4500, 1313, 109), (21_600_000, 2000, 5)];
const TABLE: &str = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.5000000,374,44\n\
    2023-11-16 18:15:51.0000000,1313,109\n2023-11-17 00:15:46.5000000,2000,5\n";
const LINES: &str = "{\"timestamp\": 0, \"input_length\": 374, \"output_length\": 44}\n\
    {\"timestamp\": 4500, \"input_length\": 1313, \"output_length\": 109}\n\
    {\"timestamp\": 21600000, \"input_length\": 2000, \"output_length\": 5}\n";

#[test]
fn encodings_line_ends_titles_and_blank_rows_change_nothing() {
    for clean in [TABLE, LINES] {
        let utf16 =
            Vec::from_iter(format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes));
        let texts = [
            format!("\u{feff}{}", clean.replace('\n', "\r\n")),
            clean.replace('\n', "\r"),
            clean.trim().to_uppercase(),
            format!("Chat trace,\"beta\n{clean}"),
            format!("[Chat trace]\n2023-11-16\n{clean}"),
            format!("Chat trace; November\n\n{}", clean.replace('\n', "\n \n,,\n")),
        ];
        for content in texts.map(String::into_bytes).into_iter().chain([utf16]) {
            assert_eq!(read(&content, "").unwrap(), WANT, "{}", String::from_utf8_lossy(&content));
        }
    }
    assert_eq!(
        read(format!("[{}]", LINES.trim().replace('\n', ",").replace(", ", ",\n")), "").unwrap(),
        WANT
    );
}

#[test]
fn a_quoted_cell_may_span_lines() {
    let table = "timestamp,\"a\nnote\",input_length,output_length\n0,\"one\r\n\n# two\n9,x,9,9\",374,44\n\
        4.5,\"say \"\"hi\"\"\",1313,109\n21600,,2000,5\n";
    assert_eq!(read(table, "--time-unit s").unwrap(), WANT);
    let unclosed = read(format!("{table}1,\"open,2,3\n1,x,2,3\n"), "").unwrap_err();
    assert!(unclosed.to_string().contains("never closed"), "{unclosed}");
}

#[test]
fn tables_as_spreadsheets_write_them() {
    let table = |delimiter: &str, times: [&str; 3], inputs: [&str; 3]| {
        let rows = (0..3).rev().map(|row| {
            [&WANT[row].2.to_string(), "x", times[row], inputs[row]].join(delimiter) + "\n"
        });
        ["Generated Tokens", "note", " Timestamp ", "\"context_tokens\"\n"].join(delimiter)
            + &String::from_iter(rows)
    };
    let plain = ["374", "1313", "2000"];
    for (delimiter, times, inputs) in [
        (
            ";",
            ["16.11.2023 18:15:46,5", "16.11.2023 18:15:51", "17.11.2023 00:15:46,5"],
            ["374", "1.313", "2.000"],
        ),
        (
            ",",
            ["11/16/23 6:15:46.5 PM", "11/16/23 6:15:51 PM", "11/17/23 12:15:46.5 AM"],
            ["374.0", "\"1,313\"", "\"2,000\""],
        ),
        (
            "\t",
            ["2023-11-16T18:15:46.5Z", "2023-11-16T19:15:51+01:00", "2023/11/17 00:15:46.5"],
            ["374,0", "1 313", "2 000"],
        ),
        (
            "|",
            ["16-Nov-2023 18:15:46.5", "November 16, 2023 18:15:51", "17 Nov 2023 00:15:46.5"],
            plain,
        ),
        (";", ["12/12/2023 18:15:46.5", "12/12/2023 18:15:51", "13/12/2023 00:15:46.5"], plain),
        (",", ["1700158546500", "1700158551000", "1700180146500"], plain),
        (";", ["10", "14,5", "21610"], plain),
    ] {
        assert_eq!(read(table(delimiter, times, inputs), "").unwrap(), WANT, "{times:?}");
    }
    let short =
        table(",", ["23-11-16 18:15:46.5", "23-11-16 18:15:51", "23-11-17 00:15:46.5"], plain);
    assert!(read(&short, "").unwrap_err().contains("--date-order"));
    assert_eq!(read(&short, "--date-order ymd").unwrap(), WANT);
    let compact = table(",", ["20231116181559", "20231116181600", "20231116181700"], plain);
    assert_eq!(read(compact, "").unwrap()[2].0, 61_000);
    let unclear = table(
        ",",
        ["01/02/2024 18:15:46.5", "01/02/2024 18:15:51", "02/03/2024 00:15:46.5"],
        plain,
    );
    assert!(
        read(&unclear, "")
            .unwrap_err()
            .contains("line 3: in Timestamp, \"01/02/2024\" could have its day or its month first")
    );
    assert_eq!(read(unclear.replace("02/03/", "01/03/"), "--date-order mdy").unwrap(), WANT);
    let serial = table(",", ["45246.5", "45246.50005208333", "45246.75"], plain);
    assert!(read(&serial, "").unwrap_err().contains("--time-unit"));
    assert_eq!(read(&serial, "--time-unit days").unwrap(), WANT);
}

#[test]
fn a_name_or_a_format_gives_the_unit_of_time() {
    let rows = "\n0,374,44,[7]\n4500,1313,109,\"[7, 8]\"\n21600000,2000,5,";
    for content in [
        TABLE.replace("TIMESTAMP", "Time (UTC)"),
        format!("timestamp_ms,num_prefill_tokens,num_decode_tokens,note{rows}"),
        format!("timestamp,input_length,output_length,hash_ids{rows}"),
        LINES.replace("timestamp", "time_s").replace("4500", "4.5").replace("21600000", "21600"),
    ] {
        assert_eq!(read(&content, "").unwrap(), WANT, "{content}");
    }
}

#[test]
fn a_bad_row_is_named_by_its_line_and_cause() {
    let prompts =
        |second: &str| format!("{{\"prompt\": \"a\"}}\r\n\r\n{second}\r\n{{\"prompt\": \"b\"}}");
    for (content, want) in [
        (TABLE.replace("1313", "many"), "line 3: in ContextTokens, \"many\" is no whole number"),
        (TABLE.replace("109", "-1"), "line 3: in GeneratedTokens, \"-1\""),
        (TABLE.replace("109", "1.5"), "line 3: in GeneratedTokens, \"1.5\""),
        (TABLE.replace(",109", ""), "line 3: in GeneratedTokens, \"\""),
        (TABLE.replace("1313", "1,313"), "line 3: the row has 4 cells"),
        (TABLE.replace("11-17", "11-31"), "line 4: in TIMESTAMP, \"2023-11-31"),
        (
            TABLE.replace(',', ";").replace("2000", "2.000"),
            "line 4: in ContextTokens, \"2.000\" could have a decimal mark",
        ),
        (TABLE.replace("Tokens\n", "Tokens,input_length\n"), "line 1: the column \"input_length\""),
        (LINES.replace("\"timestamp\": 4500,", ""), "line 2: some rows have a time"),
        (LINES.replace("374,", "374, \"hash_ids\": [1, 2],"), "line 1: 2 hash_ids"),
        (prompts("{\"prompt\": \"cut"), "line 3: the row is not valid JSON"),
        (prompts("{\"prompt\": \"a\""), "line 3: the row is not valid JSON"),
        (prompts("{\"prompt\": 5}"), "line 3: the prompt is empty, or is not text"),
        (prompts("{\"title\": \"a\"}"), "line 3: the row has no prompt"),
        (prompts("{\"body\": {\"input\": \"a\"}}"), "line 3: body has no messages"),
        (
            prompts(r#"{"conversations": [{"from": "Ada", "value": "a"}]}"#),
            "line 3: the speaker \"Ada\"",
        ),
        (prompts("hello"), "line 3: the row is no JSON object"),
        (
            "{\"time\": 5, \"prompt\": \"a\"}\n{\"time\": 4, \"prompt\": \"a\"}".into(),
            "line 2: the row's time is before",
        ),
        (LINES.replace("4500", "4.5"), "line 2: \"4.5\" could be seconds or milliseconds"),
        (
            "time,input_len,output_len\n\"60,000\",1,1".into(),
            "line 2: in time, \"60,000\" could have",
        ),
        (format!("2023-11-16 18:15:40,9,9\n{TABLE}"), "line 1: the row looks like data"),
        (LINES[9..].into(), "line 1: the row looks like data"),
        (format!("[{}", LINES.trim()), "line 3: the list has no end"),
        ("a,b\n1,2\n".into(), "its format is not known"),
        (String::new(), "it has no requests"),
    ] {
        let message = read(&content, "").unwrap_err();
        assert!(message.contains(want), "{message}");
    }
}

#[test]
fn a_damaged_file_is_read_or_refused_but_never_panics() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for clean in [TABLE, LINES].repeat(500) {
        let mut bytes = clean.as_bytes().to_vec();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..bytes.len());
            bytes[at] = *rng.choice(b"\"{}[]\\,.:;-e9 \n\r\0\xff").unwrap();
        }
        let file = file(bytes);
        refused += usize::from(sessions(&format!("--workload {}", file.path().display())).is_err());
    }
    assert!((500..1000).contains(&refused), "{refused}");
}
