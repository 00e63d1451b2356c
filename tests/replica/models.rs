//! `/v1/models` and its entries.

use crate::replica::{TestReplica, answer, refusal};

#[tokio::test]
async fn each_listed_model_can_be_retrieved_with_or_without_escaped_slashes() {
    let replica = TestReplica::start(&["--served-model-name", "org/name"]).await;
    let list = answer(replica.get("/v1/models")).await;
    for (index, id) in [(0, "tiny"), (1, "org/name"), (1, "org%2Fname")] {
        assert_eq!(answer(replica.get(&format!("/v1/models/{id}"))).await, list["data"][index]);
    }
    assert!(refusal(replica.get("/v1/models/org"), 404).await.contains("`org` does not exist"));
}
