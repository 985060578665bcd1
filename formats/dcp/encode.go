package dcp

import (
	raw "github.com/moeckpt/moeckpt/formats/internal/rawpickle"
	"github.com/moeckpt/moeckpt/internal/torchtype"
)

const (
	metadataModule   = "torch.distributed.checkpoint.metadata"
	filesystemModule = "torch.distributed.checkpoint.filesystem"
)

// indexEncoder writes opcodes directly. Built from package pickle's values, a large index would take gigabytes.
type indexEncoder struct {
	*raw.Writer
	strings map[string]int // in the memo
}

// field is an attribute's name, and a function that pushes its value.
type field struct {
	name string
	push func()
}

func encodeIndex(m *Metadata, items int) []byte {
	const bytesPerItem = 128
	e := indexEncoder{raw.NewWriter(items * bytesPerItem), map[string]int{}}
	e.object(metadataModule, "Metadata",
		field{"state_dict_metadata", func() { e.keys(m) }},
		field{"planner_data", e.none},
		field{"storage_data", func() { e.locations(m) }})
	return e.Stop()
}

func (e indexEncoder) keys(m *Metadata) {
	e.Op(raw.EmptyDict)
	e.Batches(raw.SetItems, len(m.Tensors), func(i int) {
		t := m.Tensors[i]
		e.string(t.Name)
		e.object(metadataModule, "TensorStorageMetadata",
			field{"properties", func() { e.properties(t) }},
			field{"size", func() { e.size(t.Shape) }},
			field{"chunks", func() { e.chunks(t.Chunks) }})
	})
	e.Batches(raw.SetItems, len(m.Objects), func(i int) {
		e.string(m.Objects[i].Name)
		e.instance(metadataModule, "BytesStorageMetadata")
	})
}

// properties says: strided, no gradient, contiguous, not pinned.
func (e indexEncoder) properties(t *Tensor) {
	e.instance(metadataModule, "TensorProperties")
	state := [...]func(){
		func() { e.Global("torch", torchtype.Name(t.DType)) },
		func() { e.call("torch.serialization", "_get_layout", func() { e.string("torch.strided") }) },
		func() { e.Op(raw.PushFalse) },
		func() { e.call(metadataModule, "_MEM_FORMAT_ENCODING", func() { e.Int(0) }) },
		func() { e.Op(raw.PushFalse) },
	}
	e.Tuple(len(state), func(i int) { state[i]() })
	e.Op(raw.Build)
}

func (e indexEncoder) chunks(chunks []Chunk) {
	e.Op(raw.EmptyList)
	e.Batches(raw.Appends, len(chunks), func(i int) {
		e.object(metadataModule, "ChunkStorageMetadata",
			field{"offsets", func() { e.size(chunks[i].Box.Start) }},
			field{"sizes", func() { e.size(chunks[i].Box.Size) }})
	})
}

func (e indexEncoder) locations(m *Metadata) {
	e.Op(raw.EmptyDict)
	for _, t := range m.Tensors {
		e.Batches(raw.SetItems, len(t.Chunks), func(i int) {
			e.location(t.Name, func() { e.size(t.Chunks[i].Box.Start) }, t.Chunks[i].Location)
		})
	}
	e.Batches(raw.SetItems, len(m.Objects), func(i int) { e.location(m.Objects[i].Name, e.none, m.Objects[i].Location) })
}

func (e indexEncoder) location(key string, pushOffset func(), where Location) {
	e.object(metadataModule, "MetadataIndex",
		field{"fqn", func() { e.string(key) }},
		field{"index", e.none},
		field{"offset", pushOffset})
	e.object(filesystemModule, "_StorageInfo",
		field{"relative_path", func() { e.string(where.Path) }},
		field{"offset", func() { e.Int(int(where.Offset)) }},
		field{"length", func() { e.Int(int(where.Length)) }})
}

func (e indexEncoder) instance(module, class string) {
	e.Global(module, class)
	e.Op(raw.EmptyTuple, raw.NewObj)
}

func (e indexEncoder) object(module, class string, fields ...field) {
	e.instance(module, class)
	e.Op(raw.EmptyDict, raw.Mark)
	for _, f := range fields {
		e.string(f.name)
		f.push()
	}
	e.Op(raw.SetItems, raw.Build)
}

func (e indexEncoder) call(module, function string, pushArg func()) {
	e.Global(module, function)
	e.Tuple(1, func(int) { pushArg() })
	e.Op(raw.Reduce)
}

func (e indexEncoder) size(ints []int) {
	e.call("torch", "Size", func() { e.Tuple(len(ints), func(i int) { e.Int(ints[i]) }) })
}

func (e indexEncoder) none() { e.Op(raw.PushNone) }

func (e indexEncoder) string(s string) {
	if index, ok := e.strings[s]; ok {
		e.Get(index)
		return
	}
	e.String(s)
	e.strings[s] = e.Put()
}
