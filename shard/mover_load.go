package shard

import (
	"fmt"

	"github.com/moeckpt/moeckpt/tensor"
)

// A part is a box of a value, in memory.
type part struct {
	box   tensor.Box
	block tensor.Block
	// origin is where the block was read as it is, or nil.
	origin *tensor.View
}

// A load is tiles of a job that are read at once, and the file that they go to.
type load struct {
	box  tensor.Box
	file int32
}

func (j Job) loads() (loads []load) {
	for number, end := j.first, j.first+j.count; number < end; {
		if j.gathered {
			box, count := j.group.boxOfTiles(number, end)
			loads, number = append(loads, load{box, severalFiles}), number+count
		} else {
			tile := tileAt(tensor.Whole(j.group.shape), j.group.tile, number)
			loads, number = append(loads, load{tile, j.group.flows[0].fileOf(tile)}), number+1
		}
	}
	return loads
}

// fileOf returns the one file to which the flow takes a tile, or severalFiles.
func (f *flow) fileOf(tile tensor.Box) int32 {
	box, file := f.under(tile), int32(severalFiles)
	for i := range f.targets {
		if t := &f.targets[i]; t.file != file && t.box.Overlaps(box) {
			if file != severalFiles {
				return severalFiles
			}
			file = t.file
		}
	}
	return file
}

// loaded is what a tile needs of one flow: parts of the value itself, or else the value over its
// packed operands.
type loaded struct {
	parts  []part
	packed Value
}

// window returns parts that cover all that f's targets take from a window of the tile.
func (l loaded) window(f *flow, window tensor.Box, memory *arena) ([]part, error) {
	if l.packed == nil {
		return l.parts, nil
	}
	box, needed := f.needs(window)
	if !needed {
		return nil, nil
	}
	return f.readPart(l.packed, box, memory)
}

// readPart reads a box of v, which stands for the flow's value.
func (f *flow) readPart(v Value, box tensor.Box, memory *arena) ([]part, error) {
	block := memory.block(v.DType(), box.Size, storedOrder(v))
	if err := v.Read(box, block); err != nil {
		return nil, fmt.Errorf("%s: %w", f.name, err)
	}
	return []part{{box: box, block: block}}, nil
}

// load reads what the targets of each flow need of a tile.
func (m *Mover) load(g *group, tile tensor.Box) (sources []loaded, err error) {
	m.in.reset()
	sources = make([]loaded, len(g.flows))
	var reads batch
	encoded := encodings{}
	for i, f := range g.flows {
		box, needed := f.needs(f.under(tile))
		if !needed {
			continue
		}
		if stored := m.direct(f); stored != nil {
			sources[i].parts = reads.add(stored, box)
		} else if f.tiled() != nil {
			if sources[i].parts, err = encoded.load(f, tile, &m.in); err != nil {
				return nil, err
			}
		} else if packedIn(f.value) != nil {
			sources[i].packed = f.value.(packed).from(box, func(operand *Stored, box tensor.Box) Value { return held{operand, reads.add(operand, box)} })
		} else if sources[i].parts, err = f.readPart(f.value, box, &m.in); err != nil {
			return nil, err
		}
	}
	return sources, reads.read(&m.in)
}

// A batch reads many boxes together, so that those whose rows interleave share their calls.
type batch struct {
	views []tensor.View
	parts []*part
}

// add returns the parts of a box, whose blocks read will fill in.
func (b *batch) add(stored *Stored, box tensor.Box) (parts []part) {
	for chunk := range stored.within(box) {
		parts, b.views = append(parts, part{box: chunk.Box}), append(b.views, chunk.View)
	}
	for i := range parts {
		b.parts = append(b.parts, &parts[i])
	}
	return parts
}

func (b *batch) read(memory *arena) error {
	blocks, err := readViews(b.views, memory)
	for i, block := range blocks {
		b.parts[i].block, b.parts[i].origin = block, &b.views[i]
	}
	return err
}

// held stands for a value within the parts of it that are in memory.
type held struct {
	Value
	parts []part
}

func (h held) Read(box tensor.Box, dst tensor.Block) error { return copyParts(dst, box, h.parts) }

// copyParts fills dst, which holds box, from the parts that overlap it.
func copyParts(dst tensor.Block, box tensor.Box, parts []part) error {
	for _, p := range parts {
		if err := copyOverlap(dst, box, p.block, p.box); err != nil {
			return err
		}
	}
	return nil
}

// direct returns the stored value whose bytes can be copied straight to the flow's targets, or nil.
// The copy itself does a cast, unless a target is wider than the type that was cast to.
func (m *Mover) direct(f *flow) *Stored {
	if _, isCast := f.value.(*cast); isCast {
		for i := range f.targets {
			if m.plan.tensorOf(&f.targets[i]).DType != f.value.DType() {
				return nil
			}
		}
	}
	return uncast(f.value)
}

// needs returns the least box that holds all that the flow's targets take from a tile.
func (f *flow) needs(tile tensor.Box) (box tensor.Box, needed bool) {
	for i := range f.targets {
		common, ok := f.targets[i].box.Intersect(tile)
		switch {
		case ok && needed:
			box = hull(box, common)
		case ok:
			box, needed = common, true
		}
		if needed && box.Equal(tile) {
			break
		}
	}
	return box, needed
}
