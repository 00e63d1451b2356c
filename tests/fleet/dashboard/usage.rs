//! The table of usage.

use crate::browser::Browser;
use crate::support::Mock;
use crate::usage::after_teams;

pub async fn see_what_each_of_a_thousand_keys_used(browser: &Browser) {
    let key = |n| format!("[[key]]\nname = 'team-{n:03}'\nsecret = 'secret-{n}'\n");
    let mock = Mock::start().await;
    let proxy = after_teams(&mock, &String::from_iter((0..997).map(key))).await;

    browser.open(&proxy.admin_url).await;
    let note =
        "In all: 24 tokens in 6 requests. The top 50 of 1,001 keys. A search covers the rest.";
    browser.wait_for("#usage-note", &[note]).await;
    let first = browser.texts("#usage tr:first-child :is(.name, .limits, .reasons, .number)").await;
    let refusal = "1 refused: requests_per_minute";
    assert_eq!(first, ["search", "2 requests/min", refusal, "3", "1", "10", "0", "2"]);
    browser.click("#usage .name").await;
    browser.wait_for("#usage .part .name", &["mock", "big", "other"]).await;
    browser.type_into("#usage-filter", "TEAM-996").await;
    browser.wait_for("#usage .name", &["team-996"]).await;
}
