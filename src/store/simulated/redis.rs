//! A Redis server that runs the real scripts on the keyspace of `redis.lua`.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
};

use foldhash::HashMap;
use mlua::{Function, Lua, LuaSerdeExt, LuaString, ObjectLike, Table, Value as LuaValue};
use redis::{RedisError, RedisResult, Value};

use super::{ScriptSet, scripts::compile_script};
use crate::store::{embedded::create_msgpack_library, protocol::key_names};

thread_local! {
    /// Histories share an interpreter, because compiling the scripts takes as long as a history.
    static INTERPRETER: Interpreter = Interpreter::new();
}

/// The name is a script's SHA-1, or that of a library.
type NamedFunction = (Vec<u8>, Function);

struct Interpreter {
    lua: Lua,
    /// The table that `redis.lua` returns.
    server: Table,
    /// Maps a source to its compiled chunk.
    compiled: RefCell<HashMap<Vec<u8>, NamedFunction>>,
    /// The run of the server that executed the last command.
    run_id: Cell<u64>,
}

/// The data of a server at one time.
#[derive(Clone)]
pub struct RedisSnapshot {
    data: Table,
    writes: ScriptSet,
}

/// One run of the server process.
pub struct RedisServer {
    pub run_id: u64,
    /// The scripts whose writes the data contains.
    pub writes: ScriptSet,
    data: Table,
    loaded: BTreeMap<Vec<u8>, Function>,
}

/// Returns an interpreter with the globals of a Redis script, and the server's state.
pub fn create_interpreter() -> (Lua, Table) {
    let create = || -> mlua::Result<_> {
        let lua = Lua::new();
        let encode = lua.create_function(|_, value: LuaValue| {
            serde_json::to_string(&value).map_err(mlua::Error::external)
        })?;
        let decode = lua.create_function(|lua, json: LuaString| {
            if let Ok(row) = serde_json::from_slice::<Vec<f64>>(&json.as_bytes()) {
                return lua.create_sequence_from(row).map(LuaValue::Table);
            }
            let value: serde_json::Value =
                serde_json::from_slice(&json.as_bytes()).map_err(mlua::Error::external)?;
            lua.to_value(&value)
        })?;
        lua.globals()
            .set("cjson", lua.create_table_from([("encode", encode), ("decode", decode)])?)?;
        lua.globals().set("cmsgpack", create_msgpack_library(&lua)?)?;
        let server = lua.load(include_str!("redis.lua")).set_name("redis").eval()?;
        Ok((lua, server))
    };
    create().unwrap()
}

impl Interpreter {
    fn new() -> Self {
        let (lua, server) = create_interpreter();
        lua.load("collectgarbage('setpause', 400)").exec().unwrap();
        Self { compiled: RefCell::default(), run_id: Cell::new(0), lua, server }
    }

    /// Returns the SHA-1 of a script or the name of a library, and the function to call for it.
    fn load_source(&self, source: &[u8], is_library: bool) -> mlua::Result<NamedFunction> {
        let mut compiled = self.compiled.borrow_mut();
        if !compiled.contains_key(source) {
            let text = str::from_utf8(source).unwrap();
            let (shebang, body) = text.split_once('\n').unwrap();
            let name = match shebang.split_once("name=") {
                Some((_, name)) => name.into(),
                None => redis::Script::new(text).get_hash().into(),
            };
            compiled.insert(source.to_vec(), (name, compile_script(&self.lua, "script", body)?));
        }
        let (name, chunk) = compiled[source].clone();
        if !is_library {
            return Ok((name, chunk));
        }
        chunk.call::<()>(())?;
        Ok((name, self.server.get("registered_function")?))
    }

    fn run_script(
        &self,
        function: &Function,
        meta_key: &[u8],
        input: &[u8],
    ) -> mlua::Result<Value> {
        let lua = &self.lua;
        let keys = lua.create_sequence_from([lua.create_string(meta_key)?])?;
        let arguments = lua.create_sequence_from([lua.create_string(input)?])?;
        lua.globals().set("KEYS", &keys)?;
        lua.globals().set("ARGV", &arguments)?;
        let reply: Table = function.call((keys, arguments))?;
        if let Some(message) = reply.get::<Option<String>>("err")? {
            return Err(mlua::Error::runtime(message));
        }
        let parts = reply.sequence_values::<LuaValue>().map(|part| match part? {
            LuaValue::String(text) => Ok(Value::BulkString(text.as_bytes().to_vec())),
            _ => Ok(Value::Nil),
        });
        parts.collect::<mlua::Result<_>>().map(Value::Array)
    }

    fn copy_data(&self, data: &Table) -> Table {
        self.server.call_function("copy_value", data).unwrap()
    }
}

impl RedisServer {
    /// Starts a server on a copy of `snapshot`, or on no data.
    pub fn start(run_id: u64, snapshot: Option<&RedisSnapshot>) -> Self {
        let (data, writes) = INTERPRETER.with(|interpreter| match snapshot {
            Some(snapshot) => (interpreter.copy_data(&snapshot.data), snapshot.writes.clone()),
            None => (interpreter.lua.create_table().unwrap(), ScriptSet::new()),
        });
        Self { run_id, writes, data, loaded: BTreeMap::new() }
    }

    pub fn take_snapshot(&self) -> RedisSnapshot {
        let data = INTERPRETER.with(|interpreter| interpreter.copy_data(&self.data));
        RedisSnapshot { data, writes: self.writes.clone() }
    }

    pub fn flush_data(&mut self) {
        *self = Self { loaded: self.loaded.clone(), ..Self::start(self.run_id, None) };
    }

    pub fn execute_command(&mut self, command: &[Vec<u8>], now_us: i64) -> RedisResult<Value> {
        let arguments: Vec<&[u8]> = command.iter().map(Vec::as_slice).collect();
        let reply = INTERPRETER.with(|interpreter| {
            interpreter.server.raw_set("data", &self.data)?;
            interpreter.server.raw_set("now_us", now_us)?;
            if interpreter.run_id.replace(self.run_id) != self.run_id {
                interpreter.server.call_function::<()>("set_run_id", self.run_id)?;
            }
            match arguments[..] {
                [b"FUNCTION", b"LOAD", b"REPLACE", library] => {
                    self.loaded.extend([interpreter.load_source(library, true)?]);
                    Ok(Ok(Value::Okay))
                }
                [b"EVAL", source, _, meta_key, .., input] => {
                    let (name, function) = interpreter.load_source(source, false)?;
                    self.loaded.insert(name, function.clone());
                    interpreter.run_script(&function, meta_key, input).map(Ok)
                }
                [b"EVALSHA" | b"FCALL", name, _, meta_key, .., input]
                    if let Some(function) = self.loaded.get(name) =>
                {
                    interpreter.run_script(function, meta_key, input).map(Ok)
                }
                [b"HMGET", meta_key, ref fields @ ..] => {
                    let values = fields.iter().map(|field| {
                        let value = self.get_meta_field(meta_key, str::from_utf8(field).unwrap());
                        value.map_or(Value::Nil, |value| Value::BulkString(value.into()))
                    });
                    Ok(Ok(Value::Array(values.collect())))
                }
                [b"EVALSHA", ..] => Ok(Err("NOSCRIPT No matching script")),
                [b"FCALL", ..] => Ok(Err("ERR Function not found")),
                _ => Ok(Err("ERR unknown command")),
            }
        });
        // No fault makes a script fail, so an error is a bug in the script.
        reply.unwrap_or_else(|error| panic!("a script failed: {error}")).map_err(parse_error)
    }

    pub fn get_meta_field(&self, meta_key: &[u8], field: &str) -> Option<String> {
        let meta: Option<Table> = self.data.raw_get(str::from_utf8(meta_key).unwrap()).unwrap();
        meta?.raw_get::<Table>("items").unwrap().raw_get(field).unwrap()
    }

    /// Describes a consumer's ledger row whose calls, units or cost are negative.
    pub fn find_negative_row(&self) -> Option<String> {
        INTERPRETER.with(|Interpreter { server, .. }| {
            server.set("data", &self.data).unwrap();
            server.call_function("find_negative_row", (key_names::LEDGER, "(refunds)")).unwrap()
        })
    }
}

fn parse_error(line: &str) -> RedisError {
    let value = redis::parse_redis_value(format!("-{line}\r\n").as_bytes()).unwrap();
    value.extract_error().unwrap_err()
}
