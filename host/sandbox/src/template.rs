//! What a module's instances are made from.

use wasmgrid_model::{Error, Result, Script};
use wasmtime::component::ComponentExportIndex;

use crate::compiler::Code;
use crate::engine::Engine;
use crate::host::bindings::ModulePre;
use crate::instance::State;
use crate::warm::{Image, nth_reset, reset_name};

const STARTUP: &str = "wasmgrid:job/startup@1.1.0";

pub(crate) struct Template {
    pub linked: ModulePre<State>,
    /// Empty if each call needs a new instance.
    pub resets: Vec<ComponentExportIndex>,
    /// An interpreter's `prepare`, and what that is given.
    pub script: Option<(ComponentExportIndex, Box<[u8]>)>,
    /// The memory of the first state, once that is known, if instances can be kept warm.
    pub image: Option<Image>,
}

impl Template {
    pub fn new(engine: &Engine, code: &Code, source: &[u8]) -> Result<Self> {
        let (component, name) = (&code.component, reset_name(&code.hash));
        let resets = (0..).map_while(|at| component.get_export_index(None, nth_reset(&name, at)));
        let startup = component.get_export_index(None, STARTUP);
        let prepare = startup.and_then(|startup| component.get_export_index(Some(&startup), "prepare"));
        let script = match (prepare, Script::split(source).1) {
            (Some(prepare), Some(script)) => Some((prepare, script.text.into())),
            (None, None) => None,
            (Some(_), None) => return Err(Error::refused("the component is an interpreter, and has no script")),
            (None, Some(_)) => return Err(Error::refused("the component has a script, and is not an interpreter")),
        };
        let resets = resets.filter(|_| engine.can_keep_warm).collect();
        Ok(Self { linked: engine.link(component)?, resets, script, image: None })
    }
}
