package lora

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/internal/vector"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// delta is the share of a Change that goes to one parameter.
type delta struct {
	*Change
	cache   *Cache
	runs    []shard.Rows
	b, a    Factor
	out, in int
	toBF16  bool
}

// stripCols is how many columns of A are used at a time, so that they stay in the first-level cache.
const stripCols = 128

// rowsOfB returns the row of B for each row of a box.
func (d *delta) rowsOfB(box tensor.Box) []int {
	rows := make([]int, box.Size[0])
	for _, run := range d.runs {
		for row := max(run.Start, box.Start[0]); row < min(run.Start+run.Count, box.End(0)); row++ {
			rows[row-box.Start[0]] = (run.First + (row-run.Start)*run.Step) % d.out
		}
	}
	return rows
}

func (d *delta) addTo(box tensor.Box, values []float32) error {
	b, releaseB, errB := d.cache.matrix(d.b, d.out*d.Rank)
	defer releaseB()
	a, releaseA, errA := d.cache.matrix(d.a, d.Rank*d.in)
	defer releaseA()
	if err := cmp.Or(errB, errA); err != nil {
		return fmt.Errorf("the adapter of %s: %w", d.Module, err)
	}
	rows, width := d.rowsOfB(box), box.Size[1]
	left, strip := make([]float32, len(rows)*d.Rank), make([]float32, d.Rank*stripCols)
	for i, row := range rows {
		copy(left[i*d.Rank:], b[row*d.Rank:][:d.Rank])
	}
	for col := 0; col < width; col += stripCols {
		cols := min(stripCols, width-col)
		for k := range d.Rank {
			copy(strip[k*stripCols:], a[k*d.in+box.Start[1]+col:][:cols])
		}
		vector.AddProduct(vector.Matrix{Values: values[col:], Rows: len(rows), Cols: cols, Pitch: width},
			left, vector.Matrix{Values: strip, Rows: d.Rank, Cols: cols, Pitch: stripCols}, d.Scale, d.toBF16)
	}
	if d.Magnitudes == nil {
		return nil
	}
	return d.rescale(rows, values)
}

// rescale gives each whole row its magnitude.
func (d *delta) rescale(rows []int, values []float32) error {
	magnitudes, release, err := d.cache.matrix(Factor{Batch: d.Magnitudes}, d.out)
	defer release()
	if err != nil {
		return fmt.Errorf("the adapter of %s: %w", d.Module, err)
	}
	for i, own := range slices.Collect(slices.Chunk(values, d.in)) {
		var squares float64
		for _, v := range own {
			squares += float64(v) * float64(v)
		}
		if squares == 0 {
			return fmt.Errorf("row %d of %s is all zeros, so DoRA cannot give it a magnitude", rows[i], d.Module)
		}
		factor := magnitudes[rows[i]] / float32(math.Sqrt(squares))
		for j := range own {
			own[j] *= factor
		}
	}
	return nil
}
