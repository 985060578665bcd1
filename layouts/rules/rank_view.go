package rules

import (
	"slices"

	"github.com/moeckpt/moeckpt/verify"
)

// rankView hands verify the stored tensors of each rank. It takes only their names from the rules,
// and not how they were split, so that verify can catch a wrong split.
type rankView struct {
	*reader
	matched *matching
}

func (r *reader) rankModules(matched *matching) ([]verify.Module, error) {
	view := rankView{r, matched}
	var modules []verify.Module
	for _, m := range r.modules {
		instances, err := m.instances(matched)
		if err != nil {
			return nil, err
		}
		for _, layers := range instances {
			switch m.kind {
			case kindMLP:
				modules = append(modules, view.linearPair(layers, m))
			case kindEmbedding:
				modules = append(modules, view.embedding(layers))
			case kindEmbedding2D:
				modules = append(modules, view.embedding2D(layers[0], layers[1]))
			}
		}
	}
	return modules, nil
}

func (v rankView) linearPair(layers []string, m module) verify.Module {
	columns, row := layers[:len(layers)-1], layers[len(layers)-1:]
	pair := &verify.LinearPair{Columns: columns, Row: row[0], Activation: m.activation}
	for _, at := range v.tensorRanks(columns[0]) {
		pair.Ranks = append(pair.Ranks, verify.PairRank{
			Column: v.joined(at, columns, weightSuffix), ColumnBias: v.joined(at, columns, biasSuffix),
			Row: v.joined(at, row, weightSuffix), RowBias: v.joined(at, row, biasSuffix),
		})
	}
	for i := 1; m.biasAfterSum && i < len(pair.Ranks); i++ {
		pair.Ranks[i].RowBias = verify.Weight{}
	}
	return pair
}

func (v rankView) embedding(layers []string) verify.Module {
	embedding := &verify.VocabEmbedding{Words: layers[0]}
	if len(layers) > 1 {
		embedding.Positions = layers[1]
	}
	for _, at := range v.tensorRanks(layers[0]) {
		embedding.Ranks = append(embedding.Ranks, verify.EmbeddingRank{
			Words: v.joined(at, layers[:1], weightSuffix), Positions: v.joined(at, layers[1:], weightSuffix),
		})
	}
	return embedding
}

func (v rankView) embedding2D(words, norm string) verify.Module {
	embedding := &verify.Embedding2D{
		Words: words, Norm: norm,
		Parts:      v.parts(rank{}, words+weightSuffix),
		NormWeight: v.joined(rank{}, []string{norm}, weightSuffix),
		NormBias:   v.joined(rank{}, []string{norm}, biasSuffix),
	}
	table := v.matched.members[words+weightSuffix]
	for _, s := range table.splits {
		if s.offset != nil && embedding.Offsets.Absent() {
			embedding.Offsets = v.stored(rank{}, s.offset.fill(table.words, 0))
		}
	}
	return embedding
}

// tensorRanks returns the ranks that work on a layer together: those along the axes that split it.
func (v rankView) tensorRanks(layer string) []rank {
	m := v.matched.members[layer+weightSuffix]
	var first rank
	if m.hasExperts() {
		first[ep] = m.expert / (m.experts / v.grid[ep])
	}
	var axes []axis
	for _, s := range m.splits {
		axes = append(axes, s.over...)
	}
	return v.grid.along(first, axes)
}

// joined lays a rank's tensors for some layers end to end. Fused layers have one tensor between them.
func (v rankView) joined(at rank, layers []string, suffix string) verify.Weight {
	var parts []verify.Weight
	var seen []*group
	for _, layer := range layers {
		if g := v.matched.members[layer+suffix].group; g != nil && !slices.Contains(seen, g) {
			seen, parts = append(seen, g), append(parts, v.parts(at, layer+suffix)...)
		}
	}
	return verify.Join(0, parts...)
}

// parts returns the tensors in which a rank stores a logical one, each as [out, in].
func (v rankView) parts(at rank, name string) []verify.Weight {
	m, perRank := v.matched.members[name], 1
	if m.hasExperts() {
		perRank = m.experts / v.grid[ep]
	}
	parts := make([]verify.Weight, len(m.form.stored))
	for i := range parts {
		parts[i] = v.stored(at, m.storedName(i, m.expert, perRank))
		if m.stacksExperts() {
			parts[i] = parts[i].Select(0, m.expert%perRank)
		}
		if m.transpose {
			parts[i] = parts[i].Transpose()
		}
	}
	return parts
}

// stored returns a tensor of a rank's file, which may be absent.
func (v rankView) stored(at rank, name string) verify.Weight {
	view, ok := v.files[v.file.name(v.grid, at)][name]
	if !ok {
		return verify.Weight{}
	}
	return verify.FromView(view)
}
