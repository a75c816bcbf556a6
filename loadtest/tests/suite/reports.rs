//! The page, and the files that earlier releases wrote.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tandem_loadtest::report::{Report, page};
use tandem_loadtest::stored::{self, Stored};
use tandem_sim::Profile;
use tokio_util::sync::CancellationToken;

use crate::figures::scripted;
use crate::file;
use crate::server::Server;

fn kept(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored").join(name)
}

/// Reads a kept file, and checks that writing it again loses nothing.
fn opens_whole<T: Stored>(name: &str) -> T {
    let content = stored::read::<T>(&kept(name)).unwrap();
    let mut again = Vec::new();
    stored::write(&content, &mut again).unwrap();
    let [before, after] = [std::fs::read(kept(name)).unwrap(), again]
        .map(|json| serde_json::from_slice::<Value>(&json).unwrap());
    assert!(before == after, "{name}");
    content
}

#[test]
fn what_the_previous_release_wrote_opens_whole() {
    opens_whole::<Profile>("profile-4ad24a9.json");
    let report = opens_whole::<Report>("result-4ad24a9.json");
    assert!(page(&[report]).contains("<svg"));
}

#[test]
fn version_1_of_results_and_profiles_opens_whole() {
    assert!(opens_whole::<Profile>("profile-1.json").draft.is_some());
    let report = opens_whole::<Report>("result-1.json");
    assert!(report.answer().starts_with("Holds "), "{}", report.answer());
    let page = page(&[report.clone(), report]);
    assert_eq!((page.matches("<svg").count(), page.matches("class=\"sentence\"").count()), (7, 2));
    assert!(!["<script", "src=", "href=", "NaN"].iter().any(|text| page.contains(text)));
}

#[test]
fn a_file_of_another_kind_a_later_version_or_with_bad_figures_is_refused() {
    let profile = std::fs::read_to_string(kept("profile-1.json")).unwrap();
    for (content, cause) in [
        (profile.replace("\"version\":1", "\"version\":2"), "upgrade Tandem"),
        (profile.replace("tandem-profile", "tandem-loadtest"), "not tandem-profile"),
        (profile.replace("[2,", "[1,"), "rising counts"),
        (profile[..200].into(), "EOF"),
    ] {
        let message = stored::read::<Profile>(file(content).path()).unwrap_err().0;
        assert!(message.contains(cause), "{message}");
    }
    assert!(stored::read::<Profile>(file(format!("\u{feff}{profile}\r\n")).path()).is_ok());
}

#[tokio::test(start_paused = true)]
async fn text_stays_text_on_the_page_and_on_the_terminal() {
    let server = Server::start();
    let mut report = scripted(&server.flags[0], &[(0, "refuse")], CancellationToken::new()).await;
    report.label = "</title><b>\"&".into();
    report.model = "<b>\u{1b}[2J".into();
    let page = page(&[report.clone(), report.clone()]);
    assert!(
        !page.contains("<b>")
            && page.contains("1 failed, HTTP 429: &lt;b&gt;busy")
            && page.contains("&lt;/title&gt;")
    );
    assert!(!report.to_string().contains('\u{1b}'));
}
