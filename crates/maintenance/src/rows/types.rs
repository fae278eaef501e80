//! Rebuilding and comparing Parquet's types.

use std::sync::Arc;

use anyhow::Result;
use parquet::basic::{ConvertedType, LogicalType, Repetition, TimeUnit, Type as Physical};
use parquet::schema::types::{Type, TypePtr};

/// Copies a type, replacing each leaf with what `leaf` returns for it. `repetition`, if given,
/// overrides that of the top node. Groups keep their field ids if `ids` is set.
fn rebuilt(
    node: &Type,
    repetition: Option<Repetition>,
    ids: bool,
    leaf: &dyn Fn(&Type, Repetition) -> parquet::errors::Result<Type>,
) -> Result<TypePtr> {
    let info = node.get_basic_info();
    let repetition = repetition.or(info.has_repetition().then(|| info.repetition()));
    if node.is_primitive() {
        return Ok(Arc::new(leaf(node, repetition.unwrap_or(Repetition::REQUIRED))?));
    }
    let fields = node.get_fields().iter().map(|field| rebuilt(field, None, ids, leaf));
    let group = Type::group_type_builder(node.name())
        .with_fields(fields.collect::<Result<_>>()?)
        .with_converted_type(info.converted_type())
        .with_logical_type(info.logical_type_ref().cloned())
        .with_id(id(node).filter(|_| ids));
    Ok(Arc::new(repetition.into_iter().fold(group, |group, r| group.with_repetition(r)).build()?))
}

fn id(node: &Type) -> Option<i32> {
    node.get_basic_info().has_id().then(|| node.get_basic_info().id())
}

fn length(leaf: &Type) -> i32 {
    if let Type::PrimitiveType { type_length, .. } = leaf { *type_length } else { -1 }
}

/// The type to write a field with: INT96 becomes an INT64 timestamp in `unit`, and `repetition`, if
/// given, replaces the field's own.
pub(super) fn written(
    node: &Type,
    repetition: Option<Repetition>,
    unit: TimeUnit,
) -> Result<TypePtr> {
    rebuilt(node, repetition, true, &|leaf, repetition| {
        let info = leaf.get_basic_info();
        let builder = match leaf.get_physical_type() {
            Physical::INT96 => Type::primitive_type_builder(leaf.name(), Physical::INT64)
                .with_logical_type(Some(LogicalType::timestamp(true, unit))),
            physical => Type::primitive_type_builder(leaf.name(), physical)
                .with_converted_type(info.converted_type())
                .with_logical_type(info.logical_type_ref().cloned())
                .with_length(length(leaf))
                .with_precision(leaf.get_precision())
                .with_scale(leaf.get_scale()),
        };
        builder.with_repetition(repetition).with_id(id(leaf)).build()
    })
}

/// The type to read a field with. Its leaves lose their logical types, so that values stay
/// physical. Timestamps keep theirs, since INT96 columns have to be read as the same type.
pub(super) fn bare(node: &Type) -> Result<TypePtr> {
    rebuilt(node, None, false, &|leaf, repetition| {
        let info = leaf.get_basic_info();
        let unit = match (info.logical_type_ref(), info.converted_type()) {
            (Some(LogicalType::Timestamp(timestamp)), _) => Some(timestamp.unit),
            (_, ConvertedType::TIMESTAMP_MILLIS) => Some(TimeUnit::MILLIS),
            (_, ConvertedType::TIMESTAMP_MICROS) => Some(TimeUnit::MICROS),
            _ => None,
        };
        Type::primitive_type_builder(leaf.name(), leaf.get_physical_type())
            .with_logical_type(unit.map(|unit| LogicalType::timestamp(false, unit)))
            .with_length(length(leaf))
            .with_repetition(repetition)
            .build()
    })
}

/// Whether two fields hold the same values, apart from whether they themselves may be null.
pub(super) fn agree(a: &Type, b: &Type) -> bool {
    let (ours, theirs) = (a.get_basic_info(), b.get_basic_info());
    let is_repeated = |node: &Type| node.get_basic_info().repetition() == Repetition::REPEATED;
    // Older writers give only a converted type, and plain integers may be annotated or not.
    let converted = |node: &Type| match node.get_basic_info().converted_type() {
        ConvertedType::INT_32 | ConvertedType::INT_64 => ConvertedType::NONE,
        converted => converted,
    };
    let annotations_agree = match (ours.logical_type_ref(), theirs.logical_type_ref()) {
        (Some(ours), Some(theirs)) => ours == theirs,
        (Some(LogicalType::Timestamp(t)), None) | (None, Some(LogicalType::Timestamp(t))) => {
            t.is_adjusted_to_u_t_c && converted(a) != ConvertedType::NONE
        }
        (Some(LogicalType::Integer(_)), None)
        | (None, Some(LogicalType::Integer(_)))
        | (None, None) => true,
        _ => converted(a) != ConvertedType::NONE,
    };
    let contents_agree = match (a, b) {
        (Type::GroupType { fields: ours, .. }, Type::GroupType { fields: theirs, .. }) => {
            let child_agrees =
                |(a, b): (&TypePtr, &TypePtr)| a.is_optional() == b.is_optional() && agree(a, b);
            ours.len() == theirs.len() && ours.iter().zip(theirs).all(child_agrees)
        }
        (Type::PrimitiveType { .. }, Type::PrimitiveType { .. }) => {
            let fixed = a.get_physical_type() == Physical::FIXED_LEN_BYTE_ARRAY;
            let digits = |leaf: &Type| (leaf.get_precision(), leaf.get_scale());
            a.get_physical_type() == b.get_physical_type()
                && (!fixed || length(a) == length(b))
                && (converted(a) != ConvertedType::DECIMAL || digits(a) == digits(b))
        }
        _ => false,
    };
    a.name() == b.name()
        && is_repeated(a) == is_repeated(b)
        && id(a).zip(id(b)).is_none_or(|(a, b)| a == b)
        && converted(a) == converted(b)
        && annotations_agree
        && contents_agree
}
