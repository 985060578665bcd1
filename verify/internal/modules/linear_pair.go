package modules

import (
	"iter"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// LinearPair is a column-parallel linear layer, an activation, and a row-parallel linear layer.
type LinearPair struct {
	Columns         []string
	Row, Activation string
	Ranks           []PairRank
}

// PairRank is one rank's share of a LinearPair.
type PairRank struct{ Column, ColumnBias, Row, RowBias rankview.Weight }

func (p *LinearPair) name() string { return p.Columns[0] }

func (p *LinearPair) forward(in input) (output, error) {
	if in.values == nil {
		return output{}, misfitf("%s takes activations, not token ids", p.name())
	}
	out := output{inner: make(tokenRows, len(in.values))}
	for _, rank := range p.Ranks {
		inner, err := linear(in.values, rank.Column, rank.ColumnBias, "the column-parallel weight")
		if err != nil {
			return out, err
		}
		partial, err := linear(p.activate(inner), rank.Row, rank.RowBias, "the row-parallel weight")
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

func (p *LinearPair) unsharded(values shard.Values, tokens int, random *rand.Rand) (function, iter.Seq[input], error) {
	var weights, biases []rankview.Weight
	for _, column := range p.Columns {
		weights, biases = append(weights, wholeWeight(values, column+".weight")), append(biases, wholeWeight(values, column+".bias"))
	}
	whole := *p
	whole.Ranks = []PairRank{{
		Column: rankview.Join(0, weights...), ColumnBias: rankview.Join(0, biases...),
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
	return whole.forward, slices.Values([]input{{values: x}}), nil
}
