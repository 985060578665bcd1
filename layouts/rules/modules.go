package rules

import (
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/moeckpt/moeckpt/verify"
)

// The kinds of module.
const (
	kindMLP         = "mlp"
	kindEmbedding   = "embedding"
	kindEmbedding2D = "embedding-2d"
)

const weightSuffix, biasSuffix = ".weight", ".bias"

// moduleKeys has the keys that name the two layers of each kind.
var moduleKeys = map[string][2]string{
	kindMLP:         {"column", "row"},
	kindEmbedding:   {"words", "positions"},
	kindEmbedding2D: {"words", "norm"},
}

// module declares that some tensors compute something together, so that verify can run them.
type module struct {
	at         position
	kind       string
	weights    []pattern // those of the first layer, then that of the second
	activation string
	// biasAfterSum says that every rank stores the second layer's bias, but adds it to the finished sum.
	biasAfterSum bool
	optional     bool
}

func (p *parser) module(n *yaml.Node) module {
	m := module{at: p.at(n)}
	p.entries(n, "a module", func(key string, _, value *yaml.Node) {
		if key == "kind" {
			m.kind = p.choice(value, "kind", slices.Sorted(maps.Keys(moduleKeys))...)
		}
	})
	if m.kind == "" {
		p.failf(n, "a module needs a kind; valid: %s", strings.Join(slices.Sorted(maps.Keys(moduleKeys)), " "))
	}
	layers := moduleKeys[m.kind]
	keys := []string{"kind", layers[0], layers[1], "optional"}
	if m.kind == kindMLP {
		keys = append(keys, "activation", "bias_after_sum")
	}
	fields := p.fields(n, "a module", keys...)
	m.optional, m.biasAfterSum = p.flag(fields["optional"]), p.flag(fields["bias_after_sum"])
	if first := p.need(n, fields, layers[0]); m.kind == kindMLP {
		m.weights = p.patternList(first, weightSuffix)
		m.activation = p.choice(p.need(n, fields, "activation"), "activation", verify.Activations()...)
	} else {
		m.weights = []pattern{p.compile(first, p.text(first)+weightSuffix)}
	}
	if m.kind != kindEmbedding || fields[layers[1]] != nil {
		second := p.need(n, fields, layers[1])
		m.weights = append(m.weights, p.compile(second, p.text(second)+weightSuffix))
	}
	if p.err == nil {
		p.sameWildcards(n, m.weights[0], m.weights...)
		p.sameExperts(n, m.weights)
		p.checkModuleGrid(n, m.kind)
	}
	return m
}

func (p *parser) checkModuleGrid(n *yaml.Node, kind string) {
	l := p.layout
	switch {
	case kind == kindEmbedding2D && (len(l.file.axes) > 0 || len(l.axes) != 2):
		p.failf(n, "%s needs a grid of two axes, stacked in one file", kind)
	case kind != kindEmbedding2D && len(l.file.axes) < len(l.axes):
		p.failf(n, "%s needs a file for each rank", kind)
	}
}

// instances returns the names of the layers of each module that the declaration describes. A missing
// position embedding is left out; any other missing layer means that there is no module.
func (m module) instances(matched *matching) ([][]string, error) {
	var instances [][]string
	for _, name := range slices.Sorted(maps.Keys(matched.members)) {
		c, ok := m.weights[0].match(name)
		if !ok || matched.members[name].carry {
			continue
		}
		var layers []string
		for _, p := range m.weights {
			weight := p.fill(c.words, c.expert)
			if found, ok := matched.members[weight]; ok && !found.carry {
				layers = append(layers, strings.TrimSuffix(weight, weightSuffix))
			} else if m.kind != kindEmbedding && !m.optional {
				return nil, m.at.errorf("%s is stored, but not %s, which the module needs too", name, weight)
			}
		}
		if len(layers) == len(m.weights) || m.kind == kindEmbedding {
			instances = append(instances, layers)
		}
	}
	if instances == nil && !m.optional {
		return nil, matchesNothing(m.at, m.weights[0])
	}
	return instances, nil
}

func (l *Layout) checkModules(matched *matching) error {
	for _, m := range l.modules {
		if _, err := m.instances(matched); err != nil {
			return err
		}
	}
	return nil
}
