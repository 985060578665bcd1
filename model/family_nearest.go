package model

import (
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/lists"
)

// Nearest says which known family is most like a model of an unknown one, given the names of its tensors,
// and how the two differ. It returns "" if none is much like it.
func (c *Config) Nearest(tensors []string) string {
	var nearest *likeness
	for _, family := range byPrecedence() {
		if family.TextType != "" && c.text() == c.root {
			continue
		}
		if l := family.likeness(c, tensors); l != nil && (nearest == nil || l.distance() < nearest.distance()) {
			nearest = l
		}
	}
	if nearest == nil {
		return ""
	}
	return nearest.String()
}

// likeness is how a model differs from a family. Tensors go by their names inside a layer.
type likeness struct {
	family                 string
	surplus, missing, keys []string
	// refusal is why the family would not take the config, if it would not.
	refusal error
}

// distance counts a tensor as two keys, and a refusal as three.
func (l *likeness) distance() int {
	d := 2*(len(l.surplus)+len(l.missing)) + len(l.keys)
	if l.refusal != nil {
		d += 3
	}
	return d
}

func (l *likeness) String() string {
	var parts []string
	for _, list := range []struct {
		verb  string
		items []string
	}{{"has no place for", l.surplus}, {"needs", l.missing}, {"does not know the keys", l.keys}} {
		const most = 6
		if more := len(list.items) - most; more > 1 {
			list.items = append(list.items[:most:most], fmt.Sprint("and ", more, " more"))
		}
		if len(list.items) > 0 {
			parts = append(parts, list.verb+" "+strings.Join(list.items, ", "))
		}
	}
	if l.refusal != nil {
		parts = append(parts, fmt.Sprintf("refuses the config (%v)", l.refusal))
	}
	if len(parts) == 0 {
		return l.family + ", which has the same tensors and keys, but may compute another function"
	}
	return l.family + ", which " + strings.Join(parts, "; it ")
}

// likeness reads a config as if it were of the family. It is nil if most of the family's tensors are missing.
func (f *Family) likeness(c *Config, tensors []string) *likeness {
	disguised := c.edit()
	disguised.root.Set("model_type", f.ModelTypes[0])
	blueprint, _ := f.read(disguised) // a fault is named below
	blueprint.MTP = 0
	spec, err := blueprint.spec()
	if err != nil {
		return nil
	}
	for i := range spec.Layers { // one expert has all the names
		spec.Layers[i].MoE.Experts = min(spec.Layers[i].MoE.Experts, 1)
	}
	names, _ := disguised.Names() // the family is known
	names = names.For(spec)
	wanted, modules := map[string]bool{}, map[string]bool{}
	for t := range names.Tensors(spec) {
		if t.Presence == Required {
			wanted[names.inLayer(t.Name)], modules[moduleOf(t.Name)] = true, true
		}
	}
	surplus, missing := map[string]bool{}, maps.Clone(wanted)
	for _, name := range tensors {
		if layer := names.LayerOf(name); layer >= 0 && layer < len(spec.Layers) || modules[moduleOf(name)] { // not a tower's or an MTP layer's
			if name = names.inLayer(name); !wanted[name] {
				surplus[name] = true
			}
			delete(missing, name)
		}
	}
	if 2*len(missing) > len(wanted) {
		return nil
	}
	keys, refusal := f.unknownSettings(disguised)
	return &likeness{f.Name, slices.Sorted(maps.Keys(surplus)), slices.Sorted(maps.Keys(missing)), lists.Convert(keys, keyOf), refusal}
}

func moduleOf(name string) string { return strings.TrimSuffix(name, path.Ext(name)) }

var numberInName = regexp.MustCompile(`\.\d+\.`)

// inLayer returns a name without its layer's part, and with N for an expert's number.
func (n Names) inLayer(name string) string {
	if layer := n.LayerOf(name); layer >= 0 {
		name = strings.TrimPrefix(name, n.Layer(layer))
	}
	return numberInName.ReplaceAllString(name, ".N.")
}
