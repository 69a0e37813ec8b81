//! Our two kinds of plan node, inside DataFusion's protobuf.

use std::sync::{Arc, LazyLock};

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DataFusionError, internal_err};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion_proto::bytes::{
    Serializeable, physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use serde::{Deserialize, Serialize};
use wasmgrid_model::{CacheDef, GroupId};

use super::leaf::LeafExec;
use crate::error::Fused;
use crate::plans::{Plans, Source};
use crate::scan::ScanExec;
use crate::session::{self, Exec, SINGLE};

#[derive(Debug)]
pub struct Codec;

#[derive(Serialize, Deserialize)]
enum Node {
    Scan { cache: Arc<CacheDef>, outputs: Vec<u16>, filters: Vec<Vec<u8>> },
    Leaf { number: usize, group: Option<GroupId>, streams: usize, plan: Vec<u8> },
}

/// A leaf's plan, as it travels.
pub fn encode(plan: Exec) -> Fused<Vec<u8>> {
    Ok(physical_plan_to_bytes_with_extension_codec(without_pauses(plan)?, &Codec)?.into())
}

/// Protobuf nests only a hundred deep, so a plan's pauses are left for its receiver to put back.
fn without_pauses(plan: Exec) -> Fused<Exec> {
    let strip = |node: Exec| match node.downcast_ref::<CooperativeExec>() {
        Some(pause) if session::is_join(pause.input()) => Ok(Transformed::yes(pause.input().clone())),
        _ => Ok(Transformed::no(node)),
    };
    Ok(plan.transform_up(strip)?.data)
}

/// The plan that [`encode`] was given. It is shared, so only copies of it may be executed.
pub fn decode(bytes: &[u8]) -> Fused<Exec> {
    static FUNCTIONS: LazyLock<Arc<TaskContext>> = LazyLock::new(|| SINGLE.task_ctx());
    static DECODED: LazyLock<Plans<Exec>> = LazyLock::new(Plans::default);
    let source = Source::new(bytes, &[]);
    if let Some(plan) = DECODED.get(&source) {
        return Ok(plan);
    }
    let plan = session::with_pauses(physical_plan_from_bytes_with_extension_codec(bytes, &FUNCTIONS, &Codec)?)?;
    DECODED.keep(source, plan.clone());
    Ok(plan)
}

impl PhysicalExtensionCodec for Codec {
    fn try_encode(&self, plan: Exec, bytes: &mut Vec<u8>, _: &dyn PhysicalProtoConverterExtension) -> Fused<()> {
        let node = if let Some(scan) = plan.downcast_ref::<ScanExec>() {
            let filters = scan.filters.iter().map(|filter| Ok(filter.to_bytes()?.into())).collect::<Fused<_>>()?;
            Node::Scan { cache: scan.cache.clone(), outputs: scan.outputs().to_vec(), filters }
        } else if let Some(leaf) = plan.downcast_ref::<LeafExec>() {
            Node::Leaf { number: leaf.number, group: leaf.group, streams: leaf.streams(), plan: leaf.encoded()? }
        } else {
            return internal_err!("{} cannot be sent to another node", plan.name());
        };
        postcard::to_io(&node, bytes).map(drop).map_err(malformed)
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        _: &[Exec],
        context: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Fused<Exec> {
        Ok(match postcard::from_bytes(bytes).map_err(malformed)? {
            Node::Scan { cache, outputs, filters } => {
                let filters =
                    filters.iter().map(|filter| Expr::from_bytes_with_ctx(filter, context)).collect::<Fused<_>>()?;
                // The planning is done, so the count of rows matters no more.
                Arc::new(ScanExec::new(cache, outputs, filters, 0)?)
            }
            Node::Leaf { number, group, streams, plan } => {
                Arc::new(LeafExec::new(number, group, decode(&plan)?, streams))
            }
        })
    }
}

fn malformed(error: postcard::Error) -> DataFusionError {
    DataFusionError::External(error.into())
}
