// Package zeroexpert adds zero experts to a router and removes them again.
//
// A zero expert owns one router row and returns its input. New ones leave the function unchanged
// only if they never win and the real experts' scores stay as they are, and what that takes depends
// on the router. Rows of zeros alone never do: their logit of 0 often wins.
package zeroexpert

import (
	"encoding/binary"
	"strconv"

	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Settings is model.Router, which this package lies below.
type Settings struct {
	TopK                     int
	Sigmoid, SqrtSoftplus    bool
	Hashed                   bool
	LogitBias, SelectionBias bool
	Groups, TopGroups        int
	GroupsByBest             bool
	Renormalise              bool
	Scale                    float64
	ScaleInput               bool
}

// Router is one layer's router. Add and Remove change it in place.
type Router struct {
	Settings
	Experts, ZeroExperts int
	// Weight has a row for each expert. Logits is the logit bias, or nil.
	Weight, Logits shard.Value
	bias           []float32 // the selection bias, zeros if there is none
}

func (r *Router) rows() int { return r.Experts + r.ZeroExperts }

// LoadBias takes the selection bias, which is nil if the router has none.
func (r *Router) LoadBias(bias shard.Value) (err error) {
	if r.bias = make([]float32, r.rows()); bias != nil {
		r.bias, err = Floats(bias)
	}
	return err
}

// Bias returns the selection bias.
func (r *Router) Bias() shard.Value {
	return shard.Constant(floatBlock(r.bias, tensor.Shape{len(r.bias)}))
}

// regroup keeps the size of the router's groups after its rows have changed in number. If that cannot
// be, it keeps their number, or else lifts the limit.
func (r *Router) regroup(rowsBefore int) {
	rows := r.rows()
	switch {
	case r.Groups == 0:
	case rows%(rowsBefore/r.Groups) == 0:
		r.Groups = rows / (rowsBefore / r.Groups)
		r.TopGroups = min(r.TopGroups, r.Groups)
	case rows%r.Groups != 0:
		r.Groups, r.TopGroups = 0, 0
	}
}

// decimal rounds off the error of one multiplication or division, so that a factor which came from
// a config returns to the same number.
func decimal(x float64) float64 {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(x, 'g', 15, 64), 64)
	return rounded
}

// Floats reads one of a router's tensors, which are small.
func Floats(value shard.Value) ([]float32, error) {
	block, err := shard.Load(value, tensor.F32)
	if err != nil {
		return nil, err
	}
	floats := make([]float32, block.Shape.Elements())
	_, err = binary.Decode(block.Data, binary.LittleEndian, floats)
	return floats, err
}

func floatBlock(floats []float32, shape tensor.Shape) tensor.Block {
	data, _ := binary.Append(nil, binary.LittleEndian, floats) // a slice of floats cannot fail
	return tensor.BlockOf(data, tensor.F32, shape)
}

// meanRow returns the mean of the first rows of the router's weight or its logit bias.
func (r *Router) meanRow(of shard.Value, rows int) ([]float32, error) {
	all, err := Floats(of)
	if err != nil {
		return nil, err
	}
	sums := make([]float64, len(all)/r.rows())
	for i, x := range all[:rows*len(sums)] {
		sums[i%len(sums)] += float64(x)
	}
	mean := make([]float32, len(sums))
	for i, sum := range sums {
		mean[i] = float32(sum / float64(rows))
	}
	return mean, nil
}
