//! The queries in the manual run, over the reference workload.

use wasmgrid_model::lexer::split;

use crate::reference;

#[tokio::test]
async fn every_query_in_the_manual_runs() {
    let cluster = reference(100).await;
    for page in [include_str!("../../../../docs/sql.md"), include_str!("../../../../docs/sql-writes.md")] {
        let blocks = page.split("```sql\n").skip(1).map(|rest| rest.split("```").next().unwrap());
        let queries: Vec<&str> = blocks.flat_map(|block| split(block).all()).collect();
        assert!(queries.len() >= 3);
        for text in queries {
            let rows = cluster.grid().sql(text).execute().await.unwrap_or_else(|error| panic!("{text}: {error}"));
            assert!(rows > 0, "{text}");
        }
    }
}
