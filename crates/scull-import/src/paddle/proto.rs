//! The fields of `framework.proto` that inference needs. Lists of strings, where call stacks live, are skipped.

use prost::Message;

#[derive(Clone, PartialEq, Message)]
pub struct Program {
    #[prost(message, repeated, tag = "1")]
    pub blocks: Vec<Block>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Block {
    #[prost(message, repeated, tag = "3")]
    pub variables: Vec<Variable>,
    #[prost(message, repeated, tag = "4")]
    pub nodes: Vec<Node>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Variable {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    pub r#type: Option<VariableType>,
    #[prost(bool, tag = "3")]
    pub persistable: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct VariableType {
    #[prost(int32, tag = "1")]
    pub kind: i32,
    #[prost(message, optional, tag = "3")]
    pub dense: Option<Dense>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Dense {
    #[prost(message, optional, tag = "1")]
    pub tensor: Option<TensorType>,
    #[prost(int32, tag = "2")]
    pub offset_levels: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct TensorType {
    #[prost(int32, tag = "1")]
    pub dtype: i32,
    #[prost(int64, repeated, tag = "2")]
    pub dims: Vec<i64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Node {
    #[prost(message, repeated, tag = "1")]
    pub inputs: Vec<Slot>,
    #[prost(message, repeated, tag = "2")]
    pub outputs: Vec<Slot>,
    #[prost(string, tag = "3")]
    pub operator: String,
    #[prost(message, repeated, tag = "4")]
    pub attributes: Vec<Attribute>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Slot {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, repeated, tag = "2")]
    pub variables: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    /// Which of the other fields holds the value.
    #[prost(int32, tag = "2")]
    pub kind: i32,
    #[prost(int32, tag = "3")]
    pub int: i32,
    #[prost(float, tag = "4")]
    pub float: f32,
    #[prost(bytes = "vec", tag = "5")]
    pub text: Vec<u8>,
    #[prost(int32, repeated, tag = "6")]
    pub ints: Vec<i32>,
    #[prost(float, repeated, tag = "7")]
    pub floats: Vec<f32>,
    #[prost(bool, tag = "10")]
    pub flag: bool,
    #[prost(bool, repeated, tag = "11")]
    pub flags: Vec<bool>,
    #[prost(int32, tag = "12")]
    pub block: i32,
    #[prost(int64, tag = "13")]
    pub long: i64,
    #[prost(int64, repeated, tag = "15")]
    pub longs: Vec<i64>,
    #[prost(double, repeated, tag = "16")]
    pub doubles: Vec<f64>,
    /// Field 17 names one variable, which the wire does not tell from a list of one.
    #[prost(string, repeated, tag = "17")]
    pub variable: Vec<String>,
    #[prost(string, repeated, tag = "18")]
    pub variables: Vec<String>,
    #[prost(double, tag = "19")]
    pub double: f64,
    #[prost(message, optional, tag = "20")]
    pub scalar: Option<Scalar>,
    #[prost(message, repeated, tag = "21")]
    pub scalars: Vec<Scalar>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Scalar {
    /// 1 for `flag`, 2 for `long` and 3 for `double`.
    #[prost(int32, tag = "1")]
    pub kind: i32,
    #[prost(bool, tag = "2")]
    pub flag: bool,
    #[prost(int64, tag = "3")]
    pub long: i64,
    #[prost(double, tag = "4")]
    pub double: f64,
}

impl Variable {
    /// The declared type, if the variable is a dense tensor.
    pub fn dense(&self) -> Option<&Dense> {
        const DENSE: i32 = 7;
        self.r#type
            .as_ref()
            .filter(|declared| declared.kind == DENSE)?
            .dense
            .as_ref()
            .filter(|dense| dense.tensor.is_some())
    }

    pub fn is_array(&self) -> bool {
        const ARRAY: i32 = 13;
        self.r#type.as_ref().is_some_and(|declared| declared.kind == ARRAY)
    }
}

impl Node {
    pub fn input(&self, slot: &str) -> &[String] {
        variables_in(&self.inputs, slot)
    }

    pub fn output(&self, slot: &str) -> &[String] {
        variables_in(&self.outputs, slot)
    }
}

fn variables_in<'a>(slots: &'a [Slot], name: &str) -> &'a [String] {
    slots.iter().find(|slot| slot.name == name).map_or(&[], |slot| &slot.variables)
}
