//! The queries in the manual run, over the reference workload.

use crate::reference;

#[tokio::test]
async fn every_query_in_the_manual_runs() {
    let cluster = reference(100).await;
    let blocks =
        include_str!("../../../../docs/sql.md").split("```sql\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let queries: Vec<&str> = blocks.flat_map(|block| block.split(';')).filter(|text| !text.trim().is_empty()).collect();
    assert!(queries.len() >= 3);
    for text in queries {
        let rows = cluster.grid().sql(text).fetch().await.unwrap_or_else(|error| panic!("{text}: {error}"));
        assert!(!rows.is_empty(), "{text}");
    }
}
