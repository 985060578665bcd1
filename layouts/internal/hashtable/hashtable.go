// Package hashtable changes the type of the tables that route tokens to experts. A model has them in I64, as
// transformers does, and Megatron holds them in I32.
package hashtable

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// As returns those of a model's hash tables that have the other integer type, in the given one.
func As(dtype tensor.DType, spec *model.Spec, values shard.Values) shard.Values {
	tables := shard.Values{}
	for i := range spec.Layers {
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
