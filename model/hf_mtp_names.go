package model

import (
	"fmt"
	"strconv"
	"strings"
)

// MTPNames says what a family calls its multi-token-prediction (MTP) layers. The zero value is DeepSeek-V3's
// way: they are numbered on after the other layers, and each has a copy of the embedding and of the head.
type MTPNames struct {
	// Layers, if set, takes the place of Names.Layers, and the layers under it are numbered from 0.
	Layers string
	// Split counts each MTP layer as two under Layers: its mixer, and then its feed-forward part and last norm.
	Split bool
	// Paths gives the whole names, after Names.Prefix, of tensors that lie elsewhere. "{n}" is the MTP layer's number.
	Paths map[Role]string
	// NoCopies says that they hold no copies of the embedding and the head.
	NoCopies bool
	// PerExpert says that their experts are stored one by one, although those of the other layers are stacked.
	PerExpert bool
	// Unannounced says that the family's configs need not count them.
	Unannounced bool
}

// qwenMTP is how Qwen and EXAONE name their one MTP layer.
var qwenMTP = MTPNames{Layers: "mtp.layers.", NoCopies: true, Paths: map[Role]string{
	MTPEmbeddingNorm: "mtp.pre_fc_norm_embedding.weight", MTPHiddenNorm: "mtp.pre_fc_norm_hidden.weight",
	MTPProjection: "mtp.fc.weight", MTPFinalNorm: "mtp.norm.weight",
}}

// isMTP reports whether a layer comes after the ordinary ones.
func (n Names) isMTP(layer int) bool { return n.depth > 0 && layer >= n.depth }

// ExpertsAt returns the form in which one layer's experts are stored.
func (n Names) ExpertsAt(layer int) ExpertForm {
	if n.MTP.PerExpert && n.isMTP(layer) {
		return PerExpert
	}
	return n.Experts
}

// layerOf returns the number of the MTP layer, from 0, that has a tensor of this name, or -1.
func (m MTPNames) layerOf(name string) int {
	for _, path := range m.Paths {
		if before, _, numbered := strings.Cut(path, "{n}"); numbered {
			if n := numberAfter(name, before); n >= 0 && name == fillNumber(path, n) {
				return n
			}
		} else if name == path {
			return 0
		}
	}
	if m.Layers == "" {
		return -1
	}
	n := numberAfter(name, m.Layers)
	if m.Split && n > 0 {
		return n / 2
	}
	return n
}

func fillNumber(path string, n int) string { return strings.Replace(path, "{n}", strconv.Itoa(n), 1) }

// numberAfter returns the number that follows a prefix in a dotted name, or -1.
func numberAfter(name, prefix string) int {
	rest, found := strings.CutPrefix(name, prefix)
	number, _, _ := strings.Cut(rest, ".")
	if n, err := strconv.Atoi(number); found && err == nil && n >= 0 {
		return n
	}
	return -1
}

// endsLayer reports whether a role belongs to a layer's feed-forward part, or comes after it.
func (r Role) endsLayer() bool {
	rows := rowsOf[r]
	return r == MTPFinalNorm || rows != nil && rows[0].block != nil && !rows[0].block.mixer
}

// WithMTP returns the config with another number of MTP layers, each built as its family builds them.
func (c *Config) WithMTP(count int) (*Config, error) {
	family, err := c.family()
	if err != nil {
		return nil, err
	}
	blueprint, err := family.read(c)
	if err != nil {
		return nil, err
	}
	edited := c.edit()
	blueprint.MTP = count
	family.Describe(family.keys(edited, updating), blueprint)
	if spec, err := edited.Spec(); err != nil {
		return nil, err
	} else if len(spec.MTP) != count {
		return nil, fmt.Errorf("a %s config cannot describe them", family.Name)
	}
	return edited, nil
}
