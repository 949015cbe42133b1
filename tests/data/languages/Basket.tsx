import { useMemo, useState } from 'react';

interface Props {
  items: Array<{ id: number; name: string; price: number }>;
  onRemove: (id: number) => void;
}

export function Basket({ items, onRemove }: Props) {
  const [filter, setFilter] = useState<string>('');
  const shown = useMemo(
    () => items.filter((item) => item.name.includes(filter.trim())),
    [items, filter],
  );
  const style = {
    width: `${Math.min(shown.length * 8, 100)}%`,
    content: 'it\'s (nearly) full',
  };
  if (shown.length === 0) {
    return <p className="empty">There's nothing here (yet).</p>;
  } else {
    console.debug('showing', shown.map(({ id }) => id).join(', '));
  }
  return (
    <section style={style}>
      <input
        value={filter}
        onChange={(event) => setFilter(event.target.value)}
      />
      <ul>
        {shown.map((item) => (
          <li key={item.id} onClick={() => onRemove(item.id)}>
            {item['name']} costs {item.price.toFixed(2)}
          </li>
        ))}
      </ul>
      <footer>Don't forget to pay.</footer>
    </section>
  );
}
