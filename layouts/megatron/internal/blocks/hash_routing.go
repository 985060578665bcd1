package blocks

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func init() { args.Map(hashLayersKey) }

const hashLayersKey = "moe_n_hash_layers"

// hashTable has a row for each row of the embedding. Megatron-Bridge leaves the padding out.
func (p *placer) hashTable(name string) {
	if !p.has(model.HashTable) {
		return
	}
	rows := p.VocabRows
	if p.found(name) && len(p.Stored[p.prefix+name].Shape()) > 0 {
		rows = max(p.Stored[p.prefix+name].Shape()[0], p.Spec.Vocab)
	}
	p.add(name, shard.Pad(p.param(model.HashTable), 0, rows))
}

// HashLayers counts the layers that route by token.
func (arch *Architecture) HashLayers() int {
	return grid.Sum(arch.marks(func(l *model.Layer) bool { return l.MoE.Router.Hashed }))
}

func hashStartsNoStage(l *model.Layer) string {
	return cond.Text(l.MoE.Router.Hashed, "routes by token, which only the first stage sees")
}

func moeAlike(arch *Architecture, layer *model.Layer) bool {
	own := layer.MoE
	own.Router.Hashed = arch.MoE.Router.Hashed
	return own == arch.MoE
}

// HashTablesAs returns those of the values' hash tables that have another integer type, in the given one.
// They are published in I64, and Megatron holds them in I32.
func (arch *Architecture) HashTablesAs(dtype tensor.DType, values shard.Values) shard.Values {
	tables := shard.Values{}
	for i := range arch.Layers {
		name := model.Param{Role: model.HashTable, Layer: i}.String()
		if v := values[name]; v != nil && v.DType() != dtype && (v.DType() == tensor.I32 || v.DType() == tensor.I64) {
			tables[name] = retyped{v, dtype}
		}
	}
	return tables
}

// retyped is a value of I32 as I64, or the reverse.
type retyped struct {
	shard.Value
	dtype tensor.DType
}

func (r retyped) DType() tensor.DType     { return r.dtype }
func (r retyped) Operands() []shard.Value { return []shard.Value{r.Value} }

func (r retyped) Read(box tensor.Box, dst tensor.Block) error {
	stored := tensor.NewBlock(r.Value.DType(), box.Size)
	if err := r.Value.Read(box, stored); err != nil {
		return err
	}
	data := make([]byte, 0, box.Size.Elements()*r.dtype.Size())
	for word := range slices.Chunk(stored.Data, stored.DType.Size()) {
		low := int32(binary.LittleEndian.Uint32(word))
		if r.dtype == tensor.I64 {
			data = binary.LittleEndian.AppendUint64(data, uint64(low))
		} else if whole := int64(binary.LittleEndian.Uint64(word)); whole != int64(low) {
			return fmt.Errorf("a hash table holds %d, which is no expert's number", whole)
		} else {
			data = append(data, word[:4]...)
		}
	}
	return kernels.Copy(dst, tensor.BlockOf(data, r.dtype, box.Size))
}
