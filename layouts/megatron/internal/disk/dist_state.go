package disk

import (
	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// DistState is the optimizer's part of a torch_dist checkpoint.
type DistState struct {
	Named   []NamedState
	Vectors []Vector
	Objects []dcp.Value
}

// A NamedState is cut into chunks as its weight is. Tensor has the weight's name, and its key is Prefix and that.
type NamedState struct {
	Prefix string
	shard.Tensor
}

// A Vector is float32, and made of parts that are vectors too.
type Vector struct {
	Name  string
	Parts []shard.Expr
}

// maxVectorChunk is in elements. It keeps whole the matrix of an expert, and cuts an embedding, of
// which each data-parallel rank reads a little.
const maxVectorChunk = 1 << 25

func (s *DistState) appendChunks(chunks []distChunk, layerAxis bool) []distChunk {
	for _, state := range s.Named {
		outer := outerAxes(state.Info, layerAxis)
		state.Name = state.Prefix + state.Name
		chunks = appendChunks(chunks, state.Tensor, outer)
	}
	for _, vector := range s.Vectors {
		whole := tensor.Info{Name: vector.Name, DType: tensor.F32, Shape: tensor.Shape{0}}
		for _, part := range vector.Parts {
			offset, length := whole.Shape[0], part.Shape().Elements()
			for start := 0; start < length; start += maxVectorChunk {
				info := tensor.Info{Name: vector.Name, DType: tensor.F32, Shape: tensor.Shape{min(maxVectorChunk, length-start)}}
				box := tensor.Box{Start: []int{offset + start}, Size: info.Shape}
				chunks = append(chunks, distChunk{dcp.Part{Tensor: whole, Box: box}, shard.Tensor{Info: info, Expr: shard.Slice(part, 0, start, info.Shape[0])}})
			}
			whole.Shape[0] += length // The chunks share this shape.
		}
	}
	return chunks
}
