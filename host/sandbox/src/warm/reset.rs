//! Gives a component exports that put back its globals, if they and its memory are all that it can change.

use wasm_encoder::{
    Alias, CanonicalFunctionSection, Component, ComponentAliasSection, ComponentExportKind, ComponentExportSection,
    ComponentSectionId, ComponentTypeSection, ComponentValType, Encode, ExportKind, Function, PrimitiveValType,
    RawSection,
};
use wasmparser::{
    BinaryReader, CanonicalFunction, CanonicalOption, ComponentCanonicalSectionReader, FunctionBody, Instance,
    Operator, Parser, Payload, TypeRef, Validator, WasmFeatures,
};

use crate::Hash;

/// The parts of WebAssembly whose every way to change an instance is known here.
const UNDERSTOOD: WasmFeatures = WasmFeatures::WASM2
    .union(WasmFeatures::COMPONENT_MODEL)
    .union(WasmFeatures::EXTENDED_CONST)
    .union(WasmFeatures::RELAXED_SIMD)
    .union(WasmFeatures::TAIL_CALL)
    .union(WasmFeatures::WIDE_ARITHMETIC);

/// What the reset needs to know of a core module.
#[derive(Default)]
struct Core<'a> {
    types: u32,
    functions: u32,
    globals: u32,
    has_memory: bool,
    /// Each one's index, and the instructions that give its first value.
    mutable_globals: Vec<(u32, &'a [u8])>,
}

/// What the exports' names begin with. It has the module's hash in it, so no module can bring a false one of its own.
pub(crate) fn reset_name(hash: &Hash) -> String {
    format!("reset-x{}", hex::encode(hash))
}

/// The name of one of them, from 0.
pub(crate) fn nth_reset(name: &str, at: usize) -> String {
    format!("{name}-n{at}")
}

/// The component with a function `(growth: u32) -> u32` for each core instance that has state, or none if those might
/// not be a whole reset. Each sets its instance's globals to their first values. The one that has the memory also grows
/// that by `growth - 1` pages unless `growth` is 0, which has wasmtime read its size again, and returns that size.
pub(crate) fn add_reset(source: &[u8], name: &str) -> Option<Vec<u8>> {
    let types =
        Validator::new_with_features(UNDERSTOOD).validate_all(source).ok().filter(|_| Parser::is_component(source))?;
    let mut component = Component::new();
    // For each core module, whether it has state; and the same for each core instance.
    let (mut modules, mut instances) = (Vec::new(), Vec::new());
    for payload in sections(source) {
        let (id, range) = payload.as_section()?;
        let data = &source[range];
        match payload {
            Payload::ModuleSection { .. } => {
                let core = Core::read(data)?;
                if *modules.push_mut(core.has_memory || !core.mutable_globals.is_empty()) {
                    let id = ComponentSectionId::CoreModule.into();
                    component.section(&RawSection { id, data: &core.with_reset(data, name)? });
                    continue;
                }
            }
            Payload::InstanceSection(section) => {
                for instance in section {
                    instances.push(match instance.ok()? {
                        Instance::Instantiate { module_index, .. } => *modules.get(module_index as usize)?,
                        Instance::FromExports(_) => false,
                    });
                }
            }
            Payload::ComponentCanonicalSection(section) => {
                component.section(&canonical_functions(section)?);
                continue;
            }
            Payload::ComponentSection { .. } if !only_renames(data) => return None,
            _ => {}
        }
        component.section(&RawSection { id, data });
    }
    // A module that is imported, aliased or exported takes an index too, and would make those above wrong.
    if types.module_count() != modules.len() || !instances.contains(&true) {
        return None;
    }
    let types = types.as_ref();
    let (mut aliases, mut function_types) = (ComponentAliasSection::new(), ComponentTypeSection::new());
    let (mut lifts, mut exports) = (CanonicalFunctionSection::new(), ComponentExportSection::new());
    let size = ComponentValType::Primitive(PrimitiveValType::U32);
    function_types.function().params([("growth", PrimitiveValType::U32)]).result(Some(size));
    for (at, instance) in
        (0..).zip((0..).zip(instances).filter_map(|(instance, stateful)| stateful.then_some(instance)))
    {
        aliases.alias(Alias::CoreInstanceExport { instance, kind: ExportKind::Func, name });
        lifts.lift(types.function_count() + at, types.component_type_count(), []);
        let function = types.component_function_count() + at;
        exports.export(&*nth_reset(name, at as usize), ComponentExportKind::Func, function, None);
    }
    component.section(&aliases).section(&function_types).section(&lifts).section(&exports);
    Some(component.finish())
}

impl<'a> Core<'a> {
    /// None if it has a start function, or can change a table or a segment.
    fn read(module: &'a [u8]) -> Option<Self> {
        let mut core = Self::default();
        for payload in sections(module) {
            match payload {
                Payload::TypeSection(section) => core.types = section.count(),
                Payload::ImportSection(section) => {
                    for import in section.into_imports() {
                        let ty = import.ok()?.ty;
                        core.functions += u32::from(matches!(ty, TypeRef::Func(_)));
                        core.globals += u32::from(matches!(ty, TypeRef::Global(_)));
                    }
                }
                Payload::FunctionSection(section) => core.functions += section.count(),
                Payload::MemorySection(section) => core.has_memory = section.count() > 0,
                Payload::GlobalSection(section) => {
                    for (index, global) in (core.globals..).zip(section) {
                        let global = global.ok()?;
                        let value = global.init_expr.get_binary_reader().range();
                        // Without the `end` that closes it.
                        core.mutable_globals
                            .extend(global.ty.mutable.then(|| (index, &module[value.start..value.end - 1])));
                    }
                }
                Payload::StartSection { .. } => return None,
                Payload::CodeSectionEntry(body) if changes_tables_or_segments(&body)? => return None,
                _ => {}
            }
        }
        Some(core)
    }

    /// The module with one more function. If it lacks one of the four sections, what comes out does not compile.
    fn with_reset(&self, module: &[u8], name: &str) -> Option<Vec<u8>> {
        const I32_TO_I32: [u8; 5] = [0x60, 1, 0x7f, 1, 0x7f];
        let mut changed = wasm_encoder::Module::new();
        for payload in sections(module) {
            let Some((id, range)) = payload.as_section() else { continue };
            let mut item = Vec::new();
            match payload {
                Payload::TypeSection(_) => item.extend(I32_TO_I32),
                Payload::FunctionSection(_) => self.types.encode(&mut item),
                Payload::ExportSection(_) => {
                    name.encode(&mut item);
                    ExportKind::Func.encode(&mut item);
                    self.functions.encode(&mut item);
                }
                Payload::CodeSectionStart { .. } => self.reset().encode(&mut item),
                _ => {}
            }
            let data = if item.is_empty() { module[range].to_vec() } else { append(&module[range], &item)? };
            changed.section(&RawSection { id, data: &data });
        }
        Some(changed.finish())
    }

    fn reset(&self) -> Function {
        let mut function = Function::new([]);
        for (index, value) in &self.mutable_globals {
            function.raw(value.iter().copied()).instructions().global_set(*index);
        }
        let mut code = function.instructions();
        if self.has_memory {
            code.local_get(0).if_(wasm_encoder::BlockType::Empty);
            code.local_get(0).i32_const(1).i32_sub().memory_grow(0).drop().end().memory_size(0).end();
        } else {
            code.i32_const(0).end();
        }
        function
    }
}

/// The sections of a valid module or component, without those of what is nested in it.
fn sections(bytes: &[u8]) -> impl Iterator<Item = Payload<'_>> {
    let mut depth = 0;
    Parser::new(0).parse_all(bytes).flatten().filter(move |payload| {
        match payload {
            Payload::Version { .. } => depth += 1,
            Payload::End(_) => depth -= 1,
            _ => return depth == 1,
        }
        false
    })
}

/// A section's items, and one more.
fn append(section: &[u8], item: &[u8]) -> Option<Vec<u8>> {
    let (mut reader, mut longer) = (BinaryReader::new(section, 0), Vec::new());
    (reader.read_var_u32().ok()? + 1).encode(&mut longer);
    Some([&longer, &section[reader.current_position()..], item].concat())
}

fn changes_tables_or_segments(body: &FunctionBody<'_>) -> Option<bool> {
    use Operator::{DataDrop, ElemDrop, TableCopy, TableFill, TableGrow, TableInit, TableSet};
    for operator in body.get_operators_reader().ok()? {
        if let TableSet { .. }
        | TableGrow { .. }
        | TableFill { .. }
        | TableCopy { .. }
        | TableInit { .. }
        | ElemDrop { .. }
        | DataDrop { .. } = operator.ok()?
        {
            return Some(true);
        }
    }
    Some(false)
}

/// None if there are other built-in functions, which keep resources and tasks. Without them, only the host can give a
/// resource to drop.
fn canonical_functions(section: ComponentCanonicalSectionReader<'_>) -> Option<CanonicalFunctionSection> {
    let mut functions = CanonicalFunctionSection::new();
    for function in section {
        match function.ok()? {
            CanonicalFunction::Lift { core_func_index, type_index, options } => {
                functions.lift(core_func_index, type_index, needed(&options)?)
            }
            CanonicalFunction::Lower { func_index, options } => functions.lower(func_index, needed(&options)?),
            CanonicalFunction::ResourceDrop { resource } => functions.resource_drop(resource),
            _ => return None,
        };
    }
    Some(functions)
}

/// Leaves out the function by which a guest frees a result, since its memory is put back or dropped anyway.
fn needed(options: &[CanonicalOption]) -> Option<Vec<wasm_encoder::CanonicalOption>> {
    let encoded = |option: &CanonicalOption| match *option {
        CanonicalOption::UTF8 => Some(wasm_encoder::CanonicalOption::UTF8),
        CanonicalOption::UTF16 => Some(wasm_encoder::CanonicalOption::UTF16),
        CanonicalOption::CompactUTF16 => Some(wasm_encoder::CanonicalOption::CompactUTF16),
        CanonicalOption::Memory(index) => Some(wasm_encoder::CanonicalOption::Memory(index)),
        CanonicalOption::Realloc(index) => Some(wasm_encoder::CanonicalOption::Realloc(index)),
        _ => None,
    };
    options.iter().filter(|option| !matches!(option, CanonicalOption::PostReturn(_))).map(encoded).collect()
}

/// Whether a nested component has no code of its own, like the one that toolchains add to name an interface's types.
fn only_renames(component: &[u8]) -> bool {
    !Parser::new(0).parse_all(component).flatten().any(|payload| {
        matches!(
            payload,
            Payload::ModuleSection { .. } | Payload::InstanceSection(_) | Payload::ComponentCanonicalSection(_)
        )
    })
}
