package kernels

// minTranspose is the shortest side for which tiles beat a plain loop.
const minTranspose = 8

// A tile of a transpose takes this many of the source's runs of neighbours, and this much of each
// once cast: 16 KiB, half of a first-level cache.
const tileRuns, runBytes = 64, 256

// transpose copies from a matrix that runs along its columns to one that runs along its rows.
//
// Pitches are often powers of two, which puts all the runs of a tile into one set of the cache.
// So each tile is first copied, whole cache lines at a time, to packed scratch memory. That step
// also casts and closes gaps.
func transpose(dst, src matrix) error {
	var staging, spare [tileRuns * runBytes]byte
	dst, src = dst.transposed(), src.transposed()
	alreadyPacked := src.dtype == dst.dtype && src.dense() && src.pitch <= runBytes
	for t := range src.tiles(tileRuns, runBytes/dst.dtype.Size()) {
		to, from := dst.part(t).transposed(), src.part(t)
		if !alreadyPacked {
			from = packed(staging[:], dst.dtype, t.rows, t.cols)
			if err := copyRows(from, src.part(t)); err != nil {
				return err
			}
		}
		if to.dense() {
			turn(to, from.transposed())
			continue
		}
		turned := packed(spare[:], to.dtype, to.rows, to.cols)
		turn(turned, from.transposed())
		move(to, turned)
	}
	return nil
}

// turn copies from a matrix with dense columns to one of the same dtype with dense rows.
func turn(dst, src matrix) {
	rows, cols := transposeVector(dst, src)
	for _, rest := range [...]tile{{0, cols, rows, dst.cols - cols}, {rows, 0, dst.rows - rows, dst.cols}} {
		if rest.rows > 0 && rest.cols > 0 {
			move(dst.part(rest), src.part(rest))
		}
	}
}
