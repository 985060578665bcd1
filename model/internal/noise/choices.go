package noise

import (
	"encoding/binary"
	"math/rand/v2"

	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Choices returns an I64 matrix whose rows each hold different numbers below n. It is held in memory.
func Choices(name string, shape tensor.Shape, n int) shard.Value {
	random := rand.New(rand.NewPCG(keyOf(name), 0))
	order, data := random.Perm(n), make([]byte, 0, shape.Elements()*tensor.I64.Size())
	for range shape[0] {
		for i := range shape[1] {
			j := i + random.IntN(n-i)
			order[i], order[j] = order[j], order[i]
			data = binary.LittleEndian.AppendUint64(data, uint64(order[i]))
		}
	}
	return shard.Constant(tensor.BlockOf(data, tensor.I64, shape))
}
