//! Turns a module's bytes into code, compiling nothing that this node has compiled before.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use wasmgrid_model::{Error, Reservation, Result, Script};
use wasmtime::component::Component;

use crate::engine::Engine;
use crate::module_folder::ModuleFolder;
use crate::warm::reset_name;
use crate::{Hash, Module, Shared};

/// A compiled component.
pub(crate) struct Code {
    pub hash: Hash,
    pub component: Component,
    pub source: Arc<[u8]>,
    pub memory: Reservation,
}

/// The interpreters that modules in memory use.
#[derive(Default)]
pub(crate) struct Interpreters {
    known: Mutex<Vec<Weak<Code>>>,
    /// Held while one is compiled, so that a second script for it waits.
    compiling: Mutex<()>,
}

impl Interpreters {
    fn find(&self, hash: &Hash) -> Option<Arc<Code>> {
        let mut known = self.known.lock();
        known.retain(|code| code.strong_count() > 0);
        known.iter().filter_map(Weak::upgrade).find(|code| code.hash == *hash)
    }
}

impl Shared {
    /// `stored` is the code that the folder had for it.
    pub(crate) fn build(
        &self,
        engine: Arc<Engine>,
        hash: &Hash,
        source: Arc<[u8]>,
        stored: Option<Vec<u8>>,
    ) -> Result<Module> {
        if let (interpreter, Some(script)) = Script::split(&source) {
            let code = self.interpreter(&engine, interpreter, &script.interpreter)?;
            return Module::new(&self.config, engine, code, source);
        }
        let (code, is_new) = compile(&engine, hash, source.clone(), stored)?;
        let module = Module::new(&self.config, engine, code.clone(), source)?;
        self.folder().filter(|_| is_new).inspect(|folder| save(folder, &code));
        Ok(module)
    }

    /// The module that ends with this script, and its hash, if the node has its interpreter and it is not too large.
    pub(crate) fn complete(&self, section: &[u8], bytes_max: usize) -> Result<Option<(Hash, Vec<u8>)>> {
        let hash = Script::read(section).ok_or_else(|| Error::refused("the script is damaged"))?.interpreter;
        let stored = || Some(self.folder()?.load(&hash)?.source.into());
        let interpreter = self.interpreters.find(&hash).map(|code| code.source.clone()).or_else(stored);
        let module = interpreter.filter(|it| it.len() + section.len() <= bytes_max).map(|it| [&it, section].concat());
        Ok(module.map(|module| (hash_of(&module), module)))
    }

    fn interpreter(&self, engine: &Engine, source: &[u8], hash: &Hash) -> Result<Arc<Code>> {
        if hash_of(source) != *hash {
            return Err(Error::refused("the module's script is for another interpreter than it has; build it again"));
        }
        if let Some(code) = self.interpreters.find(hash) {
            return Ok(code);
        }
        let _compiling = self.interpreters.compiling.lock();
        if let Some(code) = self.interpreters.find(hash) {
            return Ok(code);
        }
        let stored = self.folder().and_then(|folder| folder.load(hash)).map(|stored| stored.code);
        let (code, is_new) = compile(engine, hash, source.into(), stored)?;
        // Even if this script turns out to be faulty, since the next will want the same.
        self.folder().filter(|_| is_new).inspect(|folder| save(folder, &code));
        self.interpreters.known.lock().push(Arc::downgrade(&code));
        Ok(code)
    }
}

fn hash_of(source: &[u8]) -> Hash {
    digest(&SHA256, source).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

/// Also tells whether it had to compile.
fn compile(engine: &Engine, hash: &Hash, source: Arc<[u8]>, stored: Option<Vec<u8>>) -> Result<(Arc<Code>, bool)> {
    // SAFETY: the folder gives out only code that this node signed, and it signs only what the engine compiled.
    let loaded = stored.and_then(|code| unsafe { engine.load(&code) });
    let is_new = loaded.is_none();
    let component = loaded.map_or_else(|| engine.compile(&source, &reset_name(hash)), Ok)?;
    let (code, mut memory) = (component.image_range(), engine.node_memory.reservation());
    memory.grow((source.len() + code.end.addr() - code.start.addr()) as u64)?;
    Ok((Arc::new(Code { hash: *hash, component, source, memory }), is_new))
}

fn save(folder: &ModuleFolder, code: &Code) {
    let compiled = code.component.serialize().map_err(std::io::Error::other);
    if let Err(error) = compiled.and_then(|compiled| folder.save(&code.hash, &code.source, &compiled)) {
        tracing::warn!(%error, "cannot store a module, so it must be sent again after a restart");
    }
}
