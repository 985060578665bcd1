package padding

import (
	"encoding/binary"
	"sync"

	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// meanRow is the mean of a matrix's rows. It is computed when first read, so a dry run reads no weight.
type meanRow struct {
	shape tensor.Shape
	mean  func() (shard.Value, error)
}

func newMeanRow(matrix shard.Value) shard.Value {
	rows, width := matrix.Shape()[0], matrix.Shape()[1]
	return &meanRow{tensor.Shape{1, width}, sync.OnceValues(func() (shard.Value, error) {
		sums := make([]float64, width)
		err := eachBand(matrix, func(band []float32) {
			for ; len(band) > 0; band = band[width:] {
				for i := range sums {
					sums[i] += float64(band[i])
				}
			}
		})
		mean := make([]float32, width)
		for i, sum := range sums {
			mean[i] = float32(sum / float64(rows))
		}
		data, _ := binary.Append(nil, binary.LittleEndian, mean) // a slice of floats cannot fail
		return shard.Constant(tensor.BlockOf(data, tensor.F32, tensor.Shape{1, width})), err
	})}
}

func (m *meanRow) DType() tensor.DType { return tensor.F32 }
func (m *meanRow) Shape() tensor.Shape { return m.shape }

func (m *meanRow) Read(box tensor.Box, dst tensor.Block) error {
	mean, err := m.mean()
	if err != nil {
		return err
	}
	return mean.Read(box, dst)
}

// eachBand passes a tensor to visit a few whole rows at a time.
func eachBand(matrix shard.Value, visit func(band []float32)) error {
	const bandElements = 128 << 10
	rows, width := matrix.Shape()[0], matrix.Shape()[1:].Elements()
	if width == 0 {
		return nil
	}
	step := max(bandElements/width, 1)
	data, floats := make([]byte, step*width*tensor.F32.Size()), make([]float32, step*width)
	for row := 0; row < rows; row += step {
		box := tensor.Whole(matrix.Shape()).With(0, row, min(step, rows-row))
		band := floats[:box.Size.Elements()]
		if err := matrix.Read(box, tensor.BlockOf(data[:len(band)*tensor.F32.Size()], tensor.F32, box.Size)); err != nil {
			return err
		}
		if _, err := binary.Decode(data, binary.LittleEndian, band); err != nil {
			return err
		}
		visit(band)
	}
	return nil
}
