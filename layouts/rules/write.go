package rules

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// note is what moeckpt.json keeps for this layout, because the ranks' files cannot say it.
type note struct {
	Grid layouts.Grid      `json:"grid"`
	Set  map[string]string `json:"set,omitempty"`
	// Shapes has the true shapes of padded tensors, and of renamed ones that matched a rule's later pattern.
	Shapes map[string]tensor.Shape `json:"shapes,omitempty"`
}

// Place implements layouts.Layout.
func (l *Layout) Place(m *model.Model, target layouts.Target) (*layouts.Output, error) {
	sizes, err := l.targetGrid(target)
	if err != nil {
		return nil, err
	}
	p, err := l.targetParams(target, m.Config)
	if err != nil {
		return nil, err
	}
	shapes := make(map[string]tensor.Shape, len(m.Values))
	for name, value := range m.Values {
		shapes[name] = value.Shape()
	}
	matched, err := l.match(shapes)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(l.checkCarried(matched), l.checkModules(matched)); err != nil {
		return nil, err
	}
	out := &layouts.Output{Grid: sizes.public(), Extra: shard.Values{}, Aside: matched.carried, Rules: matched.explain()}
	pads := padWriter{m, target, out, map[gap]shard.Expr{}}
	files, err := l.rankFiles(matched, sizes, p, pads.fill)
	if err != nil {
		return nil, err
	}
	if err := matched.checkSizes(p); err != nil {
		return nil, err
	}
	out.Marker, out.Dialect = files[0].path, layouts.Dialect{Set: p.settings(), VocabPadding: strings.ToLower(target.Dialect.VocabPadding)}
	values := maps.Clone(m.Values)
	maps.Copy(values, out.Extra)
	for _, file := range files {
		written, err := values.File(file.path, file.contents(), l.image)
		if err != nil {
			return nil, err
		}
		out.Files = append(out.Files, written)
	}
	out.Note, err = json.Marshal(note{out.Grid, out.Dialect.Set, matched.notedShapes()})
	return out, err
}

func (l *Layout) targetGrid(target layouts.Target) (grid, error) {
	flags := append(namesOf(l.axes), "set")
	if slices.ContainsFunc(l.rules, (*rule).padsVocabulary) {
		flags = append(flags, "vocab-padding")
	}
	if err := target.Allow(l.name, flags...); err != nil {
		return grid{}, err
	}
	var kept, sizes grid
	if target.Reshard && target.Source != nil {
		kept = gridOf(target.Source.Grid)
	}
	for _, a := range l.axes {
		sizes[a] = cmp.Or(gridOf(target.Grid)[a], kept[a], 1)
	}
	return sizes, sizes.check(l.axes)
}

func (l *Layout) targetParams(target layouts.Target, config *model.Config) (*params, error) {
	var ofSource map[string]string
	if target.Source != nil {
		ofSource = target.Source.Dialect.Set
	}
	set := map[string]string{}
	if target.Reshard {
		maps.Copy(set, ofSource)
	}
	maps.Copy(set, target.Dialect.Set)
	p, others, err := l.newParams(set, config)
	for _, name := range others {
		// The name may be a parameter of the source's rule file, since one --set serves both.
		if _, ok := ofSource[name]; !ok {
			return nil, fmt.Errorf("--set %s: %s has no such parameter; it has: %s", name, l.name, l.paramNames())
		}
	}
	return p, err
}

// checkCarried requires each `carry` rule to match something. Only writing can check that, since the
// ranks' files do not hold carried tensors.
func (l *Layout) checkCarried(m *matching) error {
	for _, r := range l.rules {
		takes := func(name string) bool { return m.members[name].rule == r }
		if r.carry && !r.optional && !slices.ContainsFunc(m.carried, takes) {
			return matchesNothing(r.at, r.forms[0].logical[0])
		}
	}
	return nil
}

// checkSizes refuses a stated size that would make a merge drop rows or keep padding.
func (m *matching) checkSizes(p *params) error {
	for _, g := range m.groups {
		shape := m.shapes[g.logicalName(0, 0)]
		for _, s := range g.splits {
			stated := cmp.Or(s.size.number, p.set[s.size.param])
			if stated != 0 && stated != shape[(s.axis+len(shape))%len(shape)] {
				return g.errorf(fmt.Errorf("%s is %d, but axis %d of shape %v is not", cmp.Or(s.size.param, "size"), stated, s.axis, shape))
			}
		}
	}
	return nil
}

// notedShapes returns note.Shapes.
func (m *matching) notedShapes() map[string]tensor.Shape {
	shapes := map[string]tensor.Shape{}
	for _, g := range m.groups {
		if name := g.logicalName(0, 0); g.padded() || g.form != &g.forms[0] && g.renames {
			shapes[name] = m.shapes[name]
		}
	}
	return shapes
}

// contents returns the placements of the shards and of the offsets.
func (f *rankFile) contents() []shard.Placement {
	placements := slices.Clone(f.placements)
	for _, offsets := range f.offsets {
		var data []byte
		for _, start := range offsets.starts {
			data = binary.LittleEndian.AppendUint32(data, uint32(start))
		}
		placements = append(placements, shard.Placement{Name: offsets.name, Expr: shard.Literal(tensor.BlockOf(data, tensor.I32, offsets.shape))})
	}
	return placements
}
