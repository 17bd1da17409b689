//! What the declarations of the schema expand to.

macro_rules! open_enum {
    ($name:ident: $base:ty { $($member:ident = $value:expr),* }) => {
        /// An enum of the file format. It can also hold values that a newer schema added.
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(pub $base);

        #[allow(non_upper_case_globals, dead_code)]
        impl $name {
            $(#[doc = concat!("`", stringify!($member), "` in the schema.")]
            pub const $member: Self = Self($value);)*
            /// Every member that the schema names.
            pub const NAMED: &[(&str, Self)] = &[$((stringify!($member), Self::$member)),*];

            /// The name in the schema, if it has one.
            pub fn name(self) -> Option<&'static str> {
                Self::NAMED.get(usize::try_from(self.0).ok()?).map(|named| named.0)
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match self.name() {
                    Some(name) => f.pad(name),
                    None => write!(f, "{}({})", stringify!($name), self.0),
                }
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, f)
            }
        }

        impl Element for $name {
            const SIZE: usize = size_of::<$base>();

            fn read(reader: &mut Reader, at: usize) -> Result<Self> {
                <$base as Element>::read(reader, at).map(Self)
            }

            fn stage(&self, writer: &mut Writer) -> Staged {
                Element::stage(&self.0, writer)
            }
        }
    };
}

macro_rules! table {
    ($name:ident[$slots:expr] { $($slot:literal $field:ident: $type:ty = $default:expr, $required:expr;)* }) => {
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name {
            $(pub $field: $type,)*
        }

        #[allow(clippy::derivable_impls)]
        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        impl Element for $name {
            const SIZE: usize = 4;

            fn read(reader: &mut Reader, at: usize) -> Result<Self> {
                let _fields = reader.table(at, stringify!($name), $slots)?;
                Ok(Self {
                    $($field: Field::read(reader, &_fields, $slot)?.unwrap_or_else(|| $default),)*
                })
            }

            fn stage(&self, writer: &mut Writer) -> Staged {
                let _defaults = Self::default();
                let fields = [$(
                    ($required || self.$field != _defaults.$field)
                        .then(|| ($slot, Field::stage(&self.$field, writer))),
                )*];
                writer.table(&fields)
            }
        }
    };
}

macro_rules! union {
    (BuiltinOptions { $($member:ident = $tag:literal),* }) => {
        union!(@enum BuiltinOptions { $($member = $tag),* });
        $(impl OptionsTable for $member {
            fn of(options: &BuiltinOptions) -> Option<&Self> {
                if let BuiltinOptions::$member(table) = options { Some(table) } else { None }
            }
        }

        impl From<$member> for BuiltinOptions {
            fn from(table: $member) -> Self {
                Self::$member(table)
            }
        })*
    };
    ($(@enum)? $name:ident { $($member:ident = $tag:literal),* }) => {
        #[derive(Clone, Debug, Default, PartialEq)]
        #[allow(clippy::large_enum_variant, clippy::enum_variant_names)]
        pub enum $name {
            #[default]
            None,
            $($member($member),)*
        }

        impl Field for $name {
            fn read(reader: &mut Reader, fields: &Fields, slot: u16) -> Result<Option<Self>> {
                let tag: Option<u8> = Field::read(reader, fields, slot)?;
                Ok(match (tag, fields.position(slot + 1)) {
                    (None | Some(0), _) | (_, None) => None,
                    $((Some($tag), Some(at)) => Some(Self::$member(Element::read(reader, at)?)),)*
                    (Some(tag), _) => {
                        return Err(read::newer(format_args!("member {tag} of {}", stringify!($name))));
                    }
                })
            }

            fn stage(&self, writer: &mut Writer) -> Staged {
                match self {
                    Self::None => Staged::Absent,
                    $(Self::$member(table) => Element::stage(table, writer).tagged($tag),)*
                }
            }
        }
    };
}
