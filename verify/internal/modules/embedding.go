package modules

import (
	"cmp"
	"iter"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
	"github.com/moeckpt/moeckpt/verify/internal/recording"
)

// VocabEmbedding looks words up in a table split by rows, and positions in one split by columns.
type VocabEmbedding struct {
	Words, Positions string
	Ranks            []EmbeddingRank
}

// EmbeddingRank is one rank's share of a VocabEmbedding.
type EmbeddingRank struct{ Words, Positions rankview.Weight }

// Embedding2D is a lookup and a layer norm on a grid that splits the vocabulary and the hidden size.
type Embedding2D struct {
	Words, Norm                   string
	Parts                         []rankview.Weight
	Offsets, NormWeight, NormBias rankview.Weight
}

func (e *VocabEmbedding) name() string { return e.Words }
func (e *Embedding2D) name() string    { return e.Words }

// layerNormEps is BLOOM's, and PyTorch's default.
const layerNormEps = 1e-5

// forward sums over ranks, of which each gives zeros for an id outside its rows, and adds positions
// to its own columns only.
func (e *VocabEmbedding) forward(in input) (output, error) {
	if in.ids == nil {
		return output{}, misfitf("%s takes token ids, not activations", e.name())
	}
	rows, hidden := e.Ranks[0].Words.Len(0), e.Ranks[0].Words.Len(1)
	if err := e.checkShapes(rows, hidden, slices.Max(in.positions)); err != nil {
		return output{}, err
	}
	out := newTokenRows(len(in.ids), hidden)
	for r, rank := range e.Ranks {
		err := lookUp(out, 0, rank.Words, in.ids, r*rows)
		if err == nil && e.Positions != "" {
			err = lookUp(out, r*rank.Positions.Len(1), rank.Positions, in.positions, 0)
		}
		if err != nil {
			return output{}, err
		}
	}
	return output{result: out}, nil
}

func (e *VocabEmbedding) checkShapes(rows, hidden, lastPosition int) error {
	for _, rank := range e.Ranks {
		err := needShape(rank.Words, "a rank's word embedding", rows, hidden)
		if err == nil && e.Positions != "" {
			err = needShape(rank.Positions, "a rank's position embedding", anySize, hidden/len(e.Ranks))
			if err == nil && lastPosition >= rank.Positions.Len(0) {
				err = misfitf("%v has no position %d", rank.Positions, lastPosition)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// lookUp adds row id-offset of a table to each token's row of dst, from a column on. It adds nothing
// if the table has no such row. Consecutive ids share one read.
func lookUp(dst tokenRows, column int, table rankview.Weight, ids []int, offset int) error {
	width := table.Len(1)
	for token, rows := 0, 0; token < len(ids); token += rows {
		first := ids[token] - offset
		if rows = 1; first < 0 || first >= table.Len(0) {
			continue
		}
		for token+rows < len(ids) && ids[token+rows] == ids[token]+rows && first+rows < table.Len(0) {
			rows++
		}
		values, err := readFloats(table.Narrow(0, first, rows))
		if err != nil {
			return err
		}
		for row := range rows {
			addFloats(dst[token+row][column:], values[row*width:][:width])
		}
	}
	return nil
}

func (e *VocabEmbedding) unsharded(values shard.Values, _ int, _ *rand.Rand) (function, iter.Seq[input], error) {
	rank := EmbeddingRank{Words: wholeWeight(values, e.Words+".weight"), Positions: wholeWeight(values, e.Positions+".weight")}
	whole := VocabEmbedding{e.Words, e.Positions, []EmbeddingRank{rank}}
	return whole.forward, everyID(rank.Words.Len(0), rank.Positions.Len(0)), needShape(rank.Words, e.Words+".weight", anySize, anySize)
}

// everyID yields batches that use every word and every position.
func everyID(words, positions int) iter.Seq[input] {
	const batch = 32
	return func(yield func(input) bool) {
		for first, count := 0, max(words, positions); first < count; first += batch {
			var in input
			for i := first; i < min(first+batch, count); i++ {
				in.ids, in.positions = append(in.ids, i%max(words, 1)), append(in.positions, i%max(positions, 1))
			}
			if !yield(in) {
				return
			}
		}
	}
}

// forward looks up on each replica, sums over the first axis, and normalises over the second.
func (e *Embedding2D) forward(in input) (output, error) {
	if in.ids == nil {
		return output{}, misfitf("%s takes token ids, not activations", e.name())
	}
	offsets, err := e.readOffsets()
	if err != nil {
		return output{}, err
	}
	b, width := e.NormWeight.Len(0), e.NormWeight.Len(1)
	if err := e.checkShapes(len(offsets), b, width); err != nil {
		return output{}, err
	}
	out := newTokenRows(len(in.ids), b*width)
	for replica := range len(offsets) * b {
		i, column := replica/b, replica%b*width
		for _, part := range e.Parts {
			if err := lookUp(out, column, part.Select(0, replica), in.ids, offsets[i]); err != nil {
				return output{}, err
			}
			column += part.Len(2)
		}
	}
	return output{result: out}, layerNorm(out, e.NormWeight, e.NormBias, b)
}

func (e *Embedding2D) checkShapes(a, b, width int) error {
	err := cmp.Or(needShape(e.NormWeight, "the norm's weight", b, width), needShape(e.NormBias, "the norm's bias", b, width))
	columns := 0
	for _, part := range e.Parts {
		err, columns = cmp.Or(err, needShape(part, "a part of the embedding", a*b, anySize, anySize)), columns+part.Len(2)
	}
	if err == nil && columns != width {
		return misfitf("%v: a replica has %d columns of the embedding, but %d of the norm", e.Parts[0], columns, width)
	}
	return err
}

func (e *Embedding2D) readOffsets() ([]int, error) {
	if len(e.Offsets.Shape()) != 1 || e.Offsets.DType() != tensor.I32 && e.Offsets.DType() != tensor.I64 {
		return nil, misfitf("%s needs a vector of offsets, one for each shard of the vocabulary", e.name())
	}
	block, err := shard.Load(e.Offsets, e.Offsets.DType())
	if err != nil {
		return nil, err
	}
	offsets, err := recording.TableOf(block)
	return recording.Integers(offsets.Values), err
}

// layerNorm normalises x in place. Each of the ranks holds an equal run of columns, and a row of
// weight and bias.
func layerNorm(x tokenRows, weight, bias rankview.Weight, ranks int) error {
	scales, err := readFloats(weight)
	if err != nil {
		return err
	}
	shifts, err := readFloats(bias)
	if err != nil || len(scales) == 0 {
		return err
	}
	for _, row := range x {
		mean, _ := reducedMoments(row, ranks, 0)
		_, variance := reducedMoments(row, ranks, mean)
		scale := 1 / math.Sqrt(variance+layerNormEps)
		for i, value := range row {
			row[i] = (value-mean)*scale*float64(scales[i]) + float64(shifts[i])
		}
	}
	return nil
}

// reducedMoments returns the mean and the mean square of row-centre, as an all-reduce of each rank's sums.
func reducedMoments(row []float64, ranks int, centre float64) (mean, meanSquare float64) {
	for columns := range slices.Chunk(row, len(row)/ranks) {
		var sum, squares float64
		for _, value := range columns {
			sum, squares = sum+(value-centre), squares+(value-centre)*(value-centre)
		}
		mean, meanSquare = mean+sum/float64(len(row)), meanSquare+squares/float64(len(row))
	}
	return mean, meanSquare
}

func (e *Embedding2D) unsharded(values shard.Values, _ int, _ *rand.Rand) (function, iter.Seq[input], error) {
	words, weight, bias := wholeWeight(values, e.Words+".weight"), wholeWeight(values, e.Norm+".weight"), wholeWeight(values, e.Norm+".bias")
	lookup := VocabEmbedding{Words: e.Words, Ranks: []EmbeddingRank{{Words: words}}}
	forward := func(in input) (output, error) {
		out, err := lookup.forward(in)
		if err != nil {
			return out, err
		}
		return out, layerNorm(out.result, weight, bias, 1)
	}
	return forward, everyID(words.Len(0), 0), cmp.Or(
		needShape(words, e.Words+".weight", anySize, anySize),
		needShape(weight, e.Norm+".weight", words.Len(1)),
		needShape(bias, e.Norm+".bias", words.Len(1)))
}
