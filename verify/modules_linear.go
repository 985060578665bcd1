package verify

import (
	"iter"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/moeckpt/moeckpt/shard"
)

func (p *LinearPair) forward(in moduleInput) (moduleOutput, error) {
	if in.values == nil {
		return moduleOutput{}, misfitf("%s takes activations, not token ids", p.name())
	}
	out := moduleOutput{inner: make(tokenRows, len(in.values))}
	for _, rank := range p.Ranks {
		inner, err := hostLinear(in.values, rank.Column, rank.ColumnBias, "the column-parallel weight")
		if err != nil {
			return out, err
		}
		partial, err := hostLinear(p.activate(inner), rank.Row, rank.RowBias, "the row-parallel weight")
		if err != nil {
			return out, err
		}
		if out.result == nil {
			out.result = newTokenRows(len(partial), partial.width())
		}
		if partial.width() != out.result.width() {
			return out, misfitf("%v gives %d outputs, and another rank %d", rank.Row, partial.width(), out.result.width())
		}
		for token := range partial {
			out.inner[token] = append(out.inner[token], inner[token]...)
			for i, value := range partial[token] {
				out.result[token][i] += value
			}
		}
	}
	return out, nil
}

func (p *LinearPair) activate(x tokenRows) tokenRows {
	width := x.width()
	if p.Activation == "swiglu" {
		width /= 2
	}
	y := newTokenRows(len(x), width)
	for token, row := range x {
		for i, value := range row[:width] {
			switch p.Activation {
			case "relu":
				y[token][i] = max(value, 0)
			case "gelu":
				y[token][i] = value * (1 + math.Erf(value/math.Sqrt2)) / 2
			case "silu":
				y[token][i] = value / (1 + math.Exp(-value))
			case "swiglu":
				y[token][i] = value / (1 + math.Exp(-value)) * row[width+i]
			}
		}
	}
	return y
}

func (p *LinearPair) unsharded(values shard.Values, tokens int, random *rand.Rand) (moduleFunc, iter.Seq[moduleInput], error) {
	var weights, biases []Weight
	for _, column := range p.Columns {
		weights, biases = append(weights, wholeWeight(values, column+".weight")), append(biases, wholeWeight(values, column+".bias"))
	}
	whole := *p
	whole.Ranks = []PairRank{{
		Column: Join(0, weights...), ColumnBias: Join(0, biases...),
		Row: wholeWeight(values, p.Row+".weight"), RowBias: wholeWeight(values, p.Row+".bias"),
	}}
	column := whole.Ranks[0].Column
	if err := needShape(column, p.name()+".weight", anySize, anySize); err != nil {
		return nil, nil, err
	}
	x := newTokenRows(tokens, column.Len(1))
	for _, row := range x {
		for i := range row {
			row[i] = random.NormFloat64()
		}
	}
	return whole.forward, slices.Values([]moduleInput{{values: x}}), nil
}
